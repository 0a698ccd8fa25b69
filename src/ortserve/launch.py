"""Runs `ortserve serve` as a child process. It imports nothing else of ours, and so stays light."""

import contextlib
import http.client
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


class StartError(RuntimeError):
    """The server ended before it was ready. The message is the end of its log."""


@dataclass(frozen=True)
class RunningServer:
    url: str
    pid: int


@contextlib.contextmanager
def serve(
    *models: str | os.PathLike[str], host: str = "127.0.0.1", port: int = 0, **flags: object
) -> Iterator[RunningServer]:
    """A server for the length of a `with` block: ready on entry, and gone on exit.

    Each keyword is a flag of `ortserve serve`, such as `precision="int8"` or `watch=True`.
    A list repeats its flag. The port is a free one unless it is given.
    """
    if flags.get("tls_client_ca"):
        raise ValueError("with tls_client_ca, this function could not ask whether it is ready")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Also fails for a port that is taken, whose server could pass for this one.
    with socket.create_server((host, port), family=family) as probe:
        port = probe.getsockname()[1]
    flags = {"log_level": "warning", **flags, "host": host, "port": port}
    command = [sys.executable, "-P", "-m", "ortserve", "serve", *_arguments(flags), "--", *models]
    # A production server's settings, its key and metrics port among them, are not this one's.
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("ORTSERVE_") or name == "ORTSERVE_CACHE"
    }
    host, tls = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), bool(flags.get("tls_cert"))
    url = f"http{'s' * tls}://{f'[{host}]' if ':' in host else host}:{port}"
    last_lines: deque[str] = deque(maxlen=10)
    child = subprocess.Popen(command, env=kept, stderr=subprocess.PIPE, text=True, errors="replace")
    relay = threading.Thread(target=_relay, args=(child.stderr, last_lines), daemon=True)
    relay.start()
    try:
        while not _is_ready(host, port, tls):
            if child.poll() is not None:
                relay.join(5)
                raise StartError(f"The server did not start:\n{''.join(last_lines).strip()}")
            time.sleep(0.1)
        yield RunningServer(url, child.pid)
    finally:
        child.terminate()
        child.wait()


def _arguments(flags: dict[str, object]) -> Iterator[str]:
    for name, given in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"


def _relay(log: Iterable[str], last_lines: deque[str]) -> None:
    """To `sys.stderr`, which is what a notebook shows."""
    for line in log:
        last_lines.append(line)
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(line)


def _is_ready(host: str, port: int, tls: bool) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=5)
    if tls:
        # It is our own child, whose certificate is for its public name.
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=5, context=context)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    return False
