"""Which device and which cores each process gets.

Threads never outnumber cores, but for one thread each where the workers themselves do.
"""

import logging
import random
import re
from dataclasses import dataclass

from ortserve.app.errors import UserError
from ortserve.app.machine.cores import Cores, read_cores
from ortserve.app.machine.gpus import Gpu, survey

# NumPy's BLAS would otherwise start a thread for every core, which no worker has work for.
_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
_THREADS_FOR_GENERATION = 8

log = logging.getLogger("ortserve")


@dataclass(frozen=True)
class Seat:
    # "cpu", or "cuda:N" with N counted among the visible GPUs.
    device: str
    # To be added to the worker's environment before it starts.
    environment: dict[str, str]
    cores: tuple[int, ...]
    threads: int


@dataclass(frozen=True)
class ProcessPlan:
    workers: list[Seat]
    ingresses: int
    # For the scheduler and the ingresses: the cores that no GPU worker has, where any are left.
    front_cores: tuple[int, ...]


def plan(
    device: str,
    workers: int | None,
    http_workers: int | None,
    cores: Cores | None = None,
    *,
    generates: bool = False,
) -> ProcessPlan:
    """`generates` says that a language model is among the models."""
    for flag, value in (("--workers", workers), ("--http-workers", http_workers)):
        if value is not None and value < 1:
            raise UserError(f"{flag} must be at least 1, not {value}.")
    cores = cores or read_cores()
    gpus = _choose_gpus(device)
    if not gpus:
        seats = _cpu_seats(cores, workers or _cpu_worker_count(cores.count, generates))
        ingresses = min(8, max(1, cores.count // 2))
        return ProcessPlan(seats, http_workers or ingresses, tuple(sorted(cores.allowed)))
    seats = _gpu_seats(cores, [gpus[n % len(gpus)] for n in range(workers or len(gpus))])
    left = set(cores.allowed).difference(*(seat.cores for seat in seats))
    # One of the cores that are left is the scheduler's. Sixteen ingresses outrun a worker's thread.
    spare = cores.count - sum(seat.threads for seat in seats) - 1
    ingresses = max(1, min(spare, 16 * len(gpus), 32))
    return ProcessPlan(seats, http_workers or ingresses, tuple(sorted(left or cores.allowed)))


def _choose_gpus(device: str) -> list[tuple[int, Gpu]]:
    text = "".join(device.lower().split())
    if not re.fullmatch(r"auto|cpu|cuda|cuda:[0-9]{1,4}(,(cuda:)?[0-9]{1,4})*", text):
        raise UserError(
            f"--device must be auto, cpu, cuda or a list such as cuda:0,2, not {device!r}."
        )
    if text == "cpu":
        return []
    found = survey()
    if not found.gpus and text != "auto":
        raise UserError(
            f"--device {text} needs a GPU that CUDA can use, but {found.lack}. "
            "Pass --device cpu to serve without one."
        )
    if found.misnamed:
        log.warning("models run on the CPU, since %s", found.lack)
    named = dict.fromkeys(int(number) for number in re.findall("[0-9]+", text))
    for index in named:
        if index >= len(found.gpus):
            visible = ", ".join(f"cuda:{number}" for number in range(len(found.gpus)))
            raise UserError(f"There is no GPU cuda:{index}. The visible GPUs are {visible}.")
    return [(index, found.gpus[index]) for index in named or range(len(found.gpus))]


def _cpu_worker_count(cores: int, generates: bool) -> int:
    """Single threads scale best, but every worker holds its own copy of every model."""
    if generates:
        # A step reads all the weights, however few sequences it has, so threads should share it.
        return min(8, max(1, cores // _THREADS_FOR_GENERATION))
    if cores <= 4:
        return cores
    most = min(cores // 2, 4 if cores <= 32 else 8)
    return min(range(most, max(2, most // 2) - 1, -1), key=lambda count: cores % count)


def _cpu_seats(cores: Cores, count: int) -> list[Seat]:
    """All the allowed cores are shared out, so under a quota the kernel still finds idle ones."""
    environment = {**_ENVIRONMENT, "CUDA_VISIBLE_DEVICES": ""}
    threads = max(1, cores.count // count)
    total = len(cores.allowed)
    shares = [cores.allowed[n * total // count : (n + 1) * total // count] for n in range(count)]
    if count > total:
        shares = [cores.allowed] * count
    return [Seat("cpu", dict(environment), tuple(sorted(share)), threads) for share in shares]


def _gpu_seats(cores: Cores, gpus: list[tuple[int, Gpu]]) -> list[Seat]:
    # A GPU worker is one busy thread. A second core takes the driver's threads and CPU nodes.
    threads = 2 if cores.count >= 8 * len(gpus) else 1
    free = list(cores.allowed)
    width = threads
    if cores.count < len(free):
        # A quota reserves no core, and other replicas on this node see the same ones.
        width = threads * len(free) // max(cores.count, len(gpus) + 1) or 1
        start = random.randrange(len(free))
        free = free[start:] + free[:start]
    seats = []
    for index, gpu in gpus:
        own = ([core for core in free if core in gpu.near_cores] or free)[:width]
        free = [core for core in free if core not in own]
        if len(gpus) > len(cores.allowed) or not own:
            own = list(cores.allowed)
        environment = {**_ENVIRONMENT, "CUDA_VISIBLE_DEVICES": gpu.selector}
        seats.append(Seat(f"cuda:{index}", environment, tuple(sorted(own)), min(threads, len(own))))
    return seats
