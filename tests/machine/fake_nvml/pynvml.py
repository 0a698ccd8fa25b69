"""NVML on a machine with four GPUs: two beside cores 0-15, and two beside cores 16-31.

With this folder on PYTHONPATH, it stands in for the real module. FAKE_NVML changes the machine:
"mig" divides the first GPU in two, "forbidden" hides it, and "mismatch" breaks the driver.
"""

import os
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_LIBRARY_NOT_FOUND = 12
NVML_ERROR_LIB_RM_VERSION_MISMATCH = 18

UUIDS = [f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "dcba"]
SLICES = [f"MIG-{digit * 8}-0000-0000-0000-000000000000" for digit in "12"]


class NVMLError(Exception):
    def __init__(self, value, text=""):
        super().__init__(text)
        self.value = value


def _is(variant):
    return os.environ.get("FAKE_NVML") == variant


def nvmlInit():
    if _is("mismatch"):
        raise NVMLError(NVML_ERROR_LIB_RM_VERSION_MISMATCH, "Driver/library version mismatch")


def nvmlSystemGetDriverVersion():
    return "580.65.06"


def nvmlSystemGetCudaDriverVersion():
    return 13000


def nvmlDeviceGetCount():
    return len(UUIDS)


def nvmlDeviceGetHandleByIndex(index):
    if _is("forbidden") and index == 0:
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    return UUIDS[index]


def nvmlDeviceGetUUID(handle):
    return handle


def nvmlDeviceGetName(handle):
    return "Fake GPU"


def nvmlDeviceGetCpuAffinity(handle, words):
    return [0xFFFF << (16 * (UUIDS.index(handle) // 2))] + [0] * (words - 1)


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    if not _is("mig") or handle != UUIDS[0] or index >= len(SLICES):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return SLICES[index]


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(used=1 << 30, total=80 << 30)


def nvmlDeviceGetUtilizationRates(handle):
    if handle in SLICES:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(gpu=10 * (UUIDS.index(handle) + 1))


def nvmlDeviceGetPowerUsage(handle):
    if handle in SLICES:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return 250_000
