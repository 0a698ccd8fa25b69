"""The GPU path. Importing this package loads neither CUDA nor ONNX Runtime."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workers.gpu.card import Card
    from workers.runner import Device

_cards: "dict[str, Card]" = {}


def prepare() -> None:
    """Load NVIDIA's libraries and prove that CUDA works. Raises DeviceError where it does not."""
    from workers.gpu.readiness import prove_cuda

    prove_cuda()


def binds(device: "Device") -> bool:
    """Whether this worker's models take the bound path. Tests can send a CPU worker down it."""
    return device.kind == "cuda" or os.environ.get("ORTSERVE_REHEARSE_GPU") == "1"


def card_of(device: "Device") -> "Card":
    from workers.gpu.card import Card
    from workers.gpu.pages import Pages

    if device.kind not in _cards:
        if device.kind == "cuda":
            from workers.gpu.cuda import CudaApi

            _cards["cuda"] = Card(Pages(CudaApi(), device.arenas))
        else:
            from workers.gpu.host import HostApi

            _cards["cpu"] = Card(Pages(HostApi(), device.arenas))
    return _cards[device.kind]
