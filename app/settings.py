"""The facts that an operator states. Whatever can be measured is not a setting."""

from msgspec import Struct

from ortserve.workers.ipc.boot import CACHE_SIZE
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.logs import LogStyle

MIB = 1 << 20
GIB = 1 << 30


class Tls(Struct, frozen=True):
    """Paths of PEM files."""

    cert: str
    key: str
    client_ca: str | None = None


class Settings(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    device: str = "auto"
    workers: int | None = None
    http_workers: int | None = None
    precision: Precision = "fp32"
    # In seconds.
    deadline: float = 30.0
    # Requests are still taken for this long after readiness has failed, so that a load balancer
    # can notice before any is turned away.
    shutdown_delay: float = 0.5
    # In bytes. For None, see `limits.arena_size`.
    memory: int | None = None
    max_body: int = 256 * MIB
    api_keys: tuple[str, ...] = ()
    # As browsers write them, or "*".
    allow_origins: tuple[str, ...] = ()
    tls: Tls | None = None
    # For each worker's models. None keeps every model on every worker.
    model_memory: int | None = None
    # No flag: it follows from the container's limit, once the processes are planned.
    worker_memory: int | None = None
    cache_size: int = CACHE_SIZE
    keep_going: bool = False
    allow_bucket_code: bool = False
    allow_model_control: bool = False
    watch: bool = False
    metrics_port: int | None = None
    triton_metrics: bool = False
    logs: LogStyle = LogStyle()

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def size_text(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1024, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size:.0f} bytes"
