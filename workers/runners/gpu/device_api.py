"""Everything that the bound path asks of a device: allocate, copy, launch, wait.

Copies and launches only join a stream's queue. Nothing orders two streams but `follow`, and the
host may rely on no result before it has waited. Addresses, streams and events are integers.
"""

from typing import Any, Protocol


class Memory(Protocol):
    """The part that work on one stream needs."""

    # As ONNX Runtime's IO binding names it.
    device_type: str
    compute: int

    def provider_options(self, graphs: bool) -> dict[str, str]:
        """What makes a session compute on the compute stream."""

    def memory(self) -> tuple[int, int]:
        """The device's free bytes, and all its bytes."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def allocate_locked(self, size: int) -> int:
        """Host memory that the device can copy from and to while the host goes on."""

    def free_locked(self, address: int) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...

    def copy_lines(
        self,
        target: int,
        target_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        lines: int,
        stream: int,
    ) -> None:
        """Copy `lines` runs of `width` bytes, each a pitch after the one before."""

    def clear(self, address: int, size: int, stream: int) -> None: ...

    def launch(self, session: Any, binding: Any, options: Any) -> None:
        """Queue a run on the compute stream."""

    def wait_for(self, stream: int) -> None: ...


class DeviceApi(Memory, Protocol):
    # Three streams, so that a download which waits for its batch holds up no later upload.
    uploads: int
    downloads: int

    def lock(self, address: int, size: int) -> None:
        """Page-lock host memory. No copy may cross the edge of a locked range afterwards."""

    def create_event(self) -> int: ...

    def destroy_event(self, event: int) -> None: ...

    def record(self, event: int, stream: int) -> None: ...

    def follow(self, stream: int, event: int) -> None:
        """Make the stream's later work wait for the event as it was last recorded."""

    def reached(self, event: int) -> bool: ...

    def wait(self, event: int) -> None: ...

    def drain(self) -> None:
        """Wait for every stream, also after a run that failed."""
