"""`ortserve doctor`: what this machine offers the server, and what it lacks."""

import contextlib
import os
import platform
import resource
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

import typer

from ortserve.app.errors import UserError
from ortserve.workers.ipc import cache, errands, wheels

_PROBE_SECONDS = 120
_FEW_FILES = 4096
_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


class Check(NamedTuple):
    state: Literal["ok", "note", "problem"]
    subject: str
    text: str


def doctor() -> None:
    """Check drivers, libraries, packages, cores and limits. Exits with 1 if there is a problem."""
    healthy = True
    for group in (_software, _cores, _limits, _gpus):
        for state, subject, text in group():
            typer.echo(f"{typer.style(f'{state:8}', fg=_COLOURS[state])}{subject:14}{text}")
            healthy &= state != "problem"
    raise typer.Exit(0 if healthy else 1)


def _software() -> Iterator[Check]:
    from ortserve.app.formats import exports
    from ortserve.app.machine.packages import conflicts

    system = f"{platform.system()} {platform.machine()}"
    yield Check("ok", "Python", f"{platform.python_version()} on {system}, {sys.executable}")
    found = ", ".join(f"{name} {version}" for name, version in wheels.installed_wheels().items())
    if problem := wheels.wheel_problem():
        yield Check("problem", "ONNX Runtime", problem)
    else:
        yield Check("ok" if found else "problem", "ONNX Runtime", found or "is not installed")
    if not (unmet := conflicts()):
        yield Check("ok", "Packages", "no conflict of versions")
    yield from (Check("problem", "Packages", text) for text in unmet)
    if exports.is_installed():
        yield Check("ok", "Export", "models with PyTorch weights can be exported")
    else:
        lacking = f"other models than ONNX need the extra `export` ({exports.how_to_install()})"
        yield Check("note", "Export", lacking)
    yield Check("ok", "Cache", str(cache.folder()))


def _cores() -> Iterator[Check]:
    from ortserve.app.machine.cores import read_cores

    cores = read_cores()
    quota = f"a cgroup quota of {cores.quota:g}" if cores.quota else "no cgroup quota"
    allowed = f"{_spans(cores.allowed)} allowed of {os.cpu_count()}"
    yield Check("ok", "Cores", f"{cores.count} usable ({allowed}; {quota})")


def _limits() -> Iterator[Check]:
    import psutil

    memory = psutil.virtual_memory()
    sizes = f"{memory.available / 2**30:.1f} GiB available of {memory.total / 2**30:.1f}"
    yield Check("ok", "Memory", f"{sizes} on the machine")
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        yield Check("ok", "Open files", "no limit")
    elif files < _FEW_FILES:
        yield Check("note", "Open files", f"at most {files}, one for each connection (ulimit -Hn)")
    else:
        yield Check("ok", "Open files", f"at most {files}")


def _gpus() -> Iterator[Check]:
    from ortserve.app.machine import gpus
    from ortserve.app.machine.placement import plan

    try:
        found, placement = gpus.survey(), plan("auto", None, None)
    except UserError as error:
        yield Check("problem", "GPU", str(error))
        return
    if found.gpus:
        version, cuda = gpus.driver()
        yield Check("ok", "Driver", f"{version}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}")
    else:
        yield Check("note", "GPU", f"none, so models run on the CPU: {found.lack}")
    for gpu, usage, seat in zip(found.gpus, gpus.usage(), placement.workers, strict=False):
        memory = f", {usage.memory_total / 2**30:.0f} GiB" if usage.memory_total else ""
        problem = _probe(seat.environment)
        text = f"{gpu.name}{memory}, {gpu.uuid}: {problem or 'ONNX Runtime computes on it'}"
        yield Check("problem" if problem else "ok", seat.device, text)
    if found.gpus:
        yield _tensorrt()
    for number, seat in enumerate(placement.workers):
        text = f"{seat.device}, cores {_spans(seat.cores)}, threads {seat.threads}"
        yield Check("ok", f"Worker {number}", text)
    if not found.gpus:
        seats = plan("cpu", None, None, generates=True).workers
        text = f"with a language model: workers {len(seats)}, threads {seats[0].threads} each"
        yield Check("ok", "Generation", text)
    yield Check(
        "ok", "HTTP workers", f"{placement.ingresses}, cores {_spans(placement.front_cores)}"
    )


def _tensorrt() -> Check:
    with contextlib.suppress(errands.ErrandFailed), errands.begin("tensorrt_version") as pipe:
        if version := errands.answer(pipe, _PROBE_SECONDS):
            return Check("ok", "TensorRT", f"{version // 10000}.{version // 100 % 100}")
    advice = f"release 10 may make image models faster. Add it with: {wheels.tensorrt_command()}"
    return Check("note", "TensorRT", f"not found; {advice}")


def _probe(environment: dict[str, str]) -> str | None:
    """What a worker on this GPU would fail with. CUDA may crash or hang, so not in this process."""
    try:
        with errands.begin("prove_cuda", environment=environment) as pipe:
            errands.answer(pipe, _PROBE_SECONDS)
    except errands.ErrandFailed as error:
        return str(error)
    return None


def _spans(cores: tuple[int, ...]) -> str:
    """As taskset writes them: 0-3,8."""
    starts = [core for core in sorted(cores) if core - 1 not in cores]
    ends = [core for core in sorted(cores) if core + 1 not in cores]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
