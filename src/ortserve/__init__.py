"""Serves ONNX models over HTTP. `app` and `workers` are links to the top of the repository."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortserve.launch import RunningServer, StartError, serve

__all__ = ["RunningServer", "StartError", "serve"]


def __getattr__(name: str) -> Any:
    """Every process of a server imports this module, and none needs these."""
    if name not in __all__:
        raise AttributeError(f"module 'ortserve' has no attribute {name!r}")
    from ortserve import launch

    return getattr(launch, name)
