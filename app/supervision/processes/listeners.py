"""The listening sockets. The parent holds them, so connections outlast an ingress's death."""

import errno
import socket
import sys

from ortserve.app.errors import UserError

BACKLOG = 4096


def listen(host: str, port: int, count: int) -> list[socket.socket]:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # Bound alone first: a shared port would join another server's in silence.
        first = _open(address, family, shared=False)
        if count == 1 or sys.platform != "linux":
            return [first] * count
        # Linux spreads connections evenly over such sockets; one socket favours one process.
        with first:
            address = first.getsockname()
        return [_open(address, family, shared=True) for _ in range(count)]
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, error, "--port") from None


def reserve(host: str, port: int, flag: str) -> socket.socket:
    """A port that is bound but not listened on, for gRPC, which opens its own sockets."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with _open(address, family, shared=False) as alone:
            address = alone.getsockname()
        held = socket.socket(family)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if port:  # Connections of an earlier server may linger on it.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(address)
        return held
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, error, flag) from None


def cannot_listen(host: str, port: int, error: Exception, flag: str) -> UserError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return UserError(f"Port {port} on {host} is already in use. Choose another with {flag}.")
    return UserError(f"Cannot listen on {host} port {port}: {error}")


def _open(address: tuple[object, ...], family: socket.AddressFamily, shared: bool) -> socket.socket:
    both = address[0] == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(
        address, family=family, backlog=BACKLOG, reuse_port=shared, dualstack_ipv6=both
    )
