"""The GPUs that this process may use, as NVML tells of them. Nothing here starts CUDA."""

import contextlib
import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pynvml

from ortserve.app.errors import UserError

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_MASK_WORDS = 64


@dataclass(frozen=True)
class Gpu:
    # The value of CUDA_VISIBLE_DEVICES under which a process sees this GPU alone.
    selector: str
    uuid: str
    name: str
    # The cores of its NUMA node; empty where that is unknown.
    near_cores: frozenset[int]
    handle: Any


@dataclass(frozen=True)
class Survey:
    gpus: tuple[Gpu, ...] = ()
    # Why there is no GPU; empty where there is one.
    lack: str = ""
    # GPUs are there and were asked for, so the lack is probably a mistake.
    misnamed: bool = False


@dataclass(frozen=True)
class GpuUsage:
    """A figure is None where the GPU does not report it, as a MIG slice does not its power."""

    index: int
    uuid: str
    utilization: float | None
    memory_used: int | None
    memory_total: int | None
    power_watts: float | None


@functools.cache
def survey() -> Survey:
    """The visible GPUs in CUDA's order. Raises UserError where one is there but out of reach."""
    inherited = os.environ.get(_VISIBLE)
    if inherited is not None and inherited.strip() in ("", "-1"):
        return Survey(lack=f"{_VISIBLE}={inherited!r} hides every GPU")
    try:
        pynvml.nvmlInit()
        present = _present()
    except pynvml.NVMLError as error:
        return Survey(lack=_explain_absence(error))
    if not present:
        return Survey(lack="the NVIDIA driver lists no GPU")
    if inherited is None:
        # NVML and CUDA number devices differently, so only a UUID names the same one to both.
        return Survey(tuple(part for gpu in present for part in _slices(gpu) or [gpu]))
    if chosen := _select(inherited, present):
        return Survey(tuple(chosen))
    lack = f"{_VISIBLE}={inherited!r} names none of this machine's {len(present)} GPUs"
    return Survey(lack=lack, misnamed=True)


def driver() -> tuple[str, int]:
    """The driver's version, and the newest CUDA that it runs (13020 for 13.2). Needs a GPU."""
    return pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()


def usage() -> list[GpuUsage]:
    try:
        gpus = survey().gpus
    except UserError:
        return []
    return [_usage(index, gpu) for index, gpu in enumerate(gpus)]


def _usage(index: int, gpu: Gpu) -> GpuUsage:
    utilization = used = total = watts = None
    with contextlib.suppress(pynvml.NVMLError):
        utilization = pynvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu / 100
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
        used, total = memory.used, memory.total
    with contextlib.suppress(pynvml.NVMLError):
        watts = pynvml.nvmlDeviceGetPowerUsage(gpu.handle) / 1000
    return GpuUsage(index, gpu.uuid, utilization, used, total, watts)


def _explain_absence(error: Any) -> str:
    missing = {
        pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed (libnvidia-ml.so.1 "
        "was not found; a container needs --gpus all)",
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    }
    if error.value in missing and not any(Path("/dev").glob("nvidia[0-9]*")):
        return missing[error.value]
    raise UserError(
        f"The NVIDIA driver does not answer: {error}. Repair it until nvidia-smi works "
        "(after an upgrade, reboot), or pass --device cpu."
    )


def _present() -> list[Gpu]:
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            # A job scheduler's device cgroup hides other jobs' GPUs this way, from CUDA too.
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                continue
            raise
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        gpus.append(Gpu(uuid, uuid, pynvml.nvmlDeviceGetName(handle), _near_cores(handle), handle))
    return gpus


def _near_cores(handle: Any) -> frozenset[int]:
    try:
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, _MASK_WORDS)
    except pynvml.NVMLError:
        return frozenset()
    return frozenset(
        64 * place + bit for place, word in enumerate(words) for bit in range(64) if word >> bit & 1
    )


def _slices(gpu: Gpu) -> list[Gpu]:
    """The MIG devices that the GPU is divided into, if it is."""
    slices = []
    with contextlib.suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu.handle)):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu.handle, index)
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                slices.append(replace(gpu, selector=uuid, uuid=uuid, handle=handle))
    return slices


def _select(inherited: str, present: list[Gpu]) -> list[Gpu]:
    """As CUDA reads the list: numbers or the starts of UUIDs, up to the first that fits no GPU.

    A number counts in CUDA's order, fastest first. It is handed on as it is, so where NVML's order
    differs, only the choice of cores and the metrics follow the wrong GPU.
    """
    named = [part for gpu in present for part in (gpu, *_slices(gpu))]
    chosen: list[Gpu] = []
    for entry in map(str.strip, inherited.split(",")):
        if entry.isdecimal():
            matches = present[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in named if entry and gpu.uuid.startswith(entry)]
        if len(matches) != 1 or any(gpu.uuid == matches[0].uuid for gpu in chosen):
            break
        chosen.append(replace(matches[0], selector=entry))
    return chosen
