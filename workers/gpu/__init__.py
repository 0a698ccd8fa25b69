"""The GPU path. Importing this package loads neither CUDA nor ONNX Runtime."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workers.findings import Finding, Findings
    from workers.gpu.bound import BoundRunner
    from workers.gpu.pages import Pages
    from workers.plain import PlainRunner
    from workers.recipe import Recipe
    from workers.runner import Device

_pages: "dict[str, Pages]" = {}


def prepare() -> None:
    """Load NVIDIA's libraries and prove that CUDA works. Raises DeviceError where it does not."""
    from workers.gpu.readiness import prove_cuda

    prove_cuda()


def binds(device: "Device") -> bool:
    """Whether this worker's models take the bound path. Tests can send a CPU worker down it."""
    return device.kind == "cuda" or os.environ.get("ORTSERVE_REHEARSE_GPU") == "1"


def bind(
    path: str,
    recipe: "Recipe",
    findings: "Findings",
    device: "Device",
    report: "list[Finding] | None" = None,
) -> "BoundRunner | PlainRunner":
    """The fastest runner that gives the model's own answers. `report` gets a line that says which.

    Call it on the thread that will run the batches: ONNX Runtime keeps graphs by thread.
    """
    from workers.gpu.capture import best_runner

    runner, finding = best_runner(path, recipe, findings, device, shared_pages(device))
    if report is not None:
        report.append(finding)
    return runner


def shared_pages(device: "Device") -> "Pages":
    """All of a worker's models share its streams and its locked memory."""
    from workers.gpu.pages import Pages

    if device.kind not in _pages:
        if device.kind == "cuda":
            from workers.gpu.cuda import CudaSeam

            _pages["cuda"] = Pages(CudaSeam(), device.arenas)
        else:
            from workers.gpu.host import HostSeam

            _pages["cpu"] = Pages(HostSeam(), device.arenas)
    return _pages[device.kind]
