"""The least pace at which a peer must send a request, or read a reply."""

import asyncio
import fcntl
import struct
import sys
import termios

# In each such period a transfer must move a sixtieth of its size, or a kilobyte if that is more.
STALL_SECONDS = 10.0
# A reader's kernel makes room in steps of up to a sixteenth of its buffer, so a steady reader can
# seem to stand still. It may therefore be this many periods ahead, and use them up later.
_PERIODS_AHEAD = 4


def least_progress(size: int) -> int:
    return max(1024, size // 60)


def undelivered(transport: asyncio.Transport) -> int:
    """With the megabytes that the kernel holds, which hide a slow reader's progress."""
    held = transport.get_write_buffer_size()
    if held and sys.platform == "linux" and (socket := transport.get_extra_info("socket")):
        held += struct.unpack("i", fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, bytes(4)))[0]
    return held


class ReadingPace:
    """Follows one reply, from when the kernel would take no more of it."""

    def __init__(self, left: int) -> None:
        self._least = least_progress(left)
        self._allowed = left

    def is_kept(self, left: int) -> bool:
        """Asked once a period, with the bytes that the client has yet to receive."""
        self._allowed = min(self._allowed - self._least, left + _PERIODS_AHEAD * self._least)
        return left <= self._allowed
