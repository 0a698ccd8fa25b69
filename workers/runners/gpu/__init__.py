"""The GPU path. Importing this package loads neither CUDA nor ONNX Runtime."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortserve.workers.runner import Device
    from ortserve.workers.runners.gpu.card import Card

_cards: "dict[str, Card]" = {}


def prepare() -> None:
    """Load NVIDIA's libraries and prove that CUDA works. Raises DeviceError where it does not."""
    from ortserve.workers.runners.gpu.readiness import prove_cuda

    prove_cuda()


def binds(device: "Device") -> bool:
    """Whether this worker's models take the bound path. Tests can send a CPU worker down it."""
    return device.kind == "cuda" or os.environ.get("ORTSERVE_REHEARSE_GPU") == "1"


def card_of(device: "Device") -> "Card":
    from ortserve.workers.runners.gpu.card import Card
    from ortserve.workers.runners.gpu.pages import Pages

    if device.kind not in _cards:
        if device.kind == "cuda":
            from ortserve.workers.runners.gpu.cuda import CudaApi

            _cards["cuda"] = Card(Pages(CudaApi(), device.arenas))
        else:
            from ortserve.workers.runners.gpu.host import HostApi

            _cards["cpu"] = Card(Pages(HostApi(), device.arenas))
    return _cards[device.kind]
