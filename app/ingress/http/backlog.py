"""Closing a listening socket resets the connections that wait in it, so first none may join."""

import contextlib
import ctypes
import socket
import struct
import sys

_SO_ATTACH_FILTER = 26
# Classic BPF, which sees a segment from its TCP header on.
_DROP_SYN = (
    (0x30, 0, 0, 13),  # Load the flags.
    (0x45, 0, 1, 0x02),  # If SYN is among them,
    (0x06, 0, 0, 0),  # drop it,
    (0x06, 0, 0, 0xFFFFFFFF),  # and else keep it whole.
)


def turn_newcomers_away(listener: socket.socket) -> None:
    """Handshakes that have begun go on. A later client's second try finds the port closed."""
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in _DROP_SYN))
        pointer = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
        # Some sandboxes have no socket filters.
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, pointer)
