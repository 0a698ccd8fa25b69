"""The GPU path. Importing this package loads neither CUDA nor ONNX Runtime."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortserve.workers.runner import Device
    from ortserve.workers.runners.gpu.card import Card
    from ortserve.workers.runners.gpu.device_api import DeviceApi

_cards: "dict[str, Card]" = {}


def prepare() -> None:
    """Load NVIDIA's libraries and prove that CUDA works. Raises DeviceError where it does not."""
    from ortserve.workers.runners.gpu.readiness import prove_cuda

    prove_cuda()


def binds(device: "Device") -> bool:
    """Whether this worker's models take the bound path."""
    return device.kind == "cuda"


def open_api(device: "Device") -> "DeviceApi":
    from ortserve.workers.runners.gpu.cuda import CudaApi

    return CudaApi()


def card_of(device: "Device") -> "Card":
    from ortserve.workers import faults
    from ortserve.workers.runners.gpu.card import Card
    from ortserve.workers.runners.gpu.pages import Pages

    if device.kind not in _cards:
        card = _cards[device.kind] = Card(Pages(open_api(device), device.arenas))
        faults.device_works = card.works
    return _cards[device.kind]
