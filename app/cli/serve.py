"""`ortserve serve`."""

import os
import re
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from ortserve.app.cli.options import PRECISION_HELP, Models
from ortserve.app.errors import UserError
from ortserve.app.settings import MIB, Settings, Tls, size_text
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.logs import LogStyle

_DEFAULT = Settings()
LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]


def _flag(name: str, help: str, **more: Any) -> Any:
    variable = "ORTSERVE_" + name.upper().replace("-", "_")
    return Option(f"--{name}", envvar=variable, help=help, **more)


def _size(text: str | int) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    # Kubernetes writes 2Gi for 2GiB.
    spelt = str(text).strip() + ("B" if str(text).strip().endswith("i") else "")
    try:
        size = int(TypeAdapter(ByteSize).validate_python(spelt))
    except ValidationError:
        size = 0
    if not 0 < size < 1 << 46 or "," in spelt:
        raise BadParameter(f"expected a size such as 512MiB or 2GB, got {text!r}")
    return size


def _keys(given: list[str] | None) -> tuple[str, ...]:
    # A key read from a file often ends in a newline.
    keys = [key.strip() for key in given or ()]
    if not all(keys):
        raise UserError("--api-key is empty. Give a key, or leave the flag out.")
    if not keys and (lines := os.environ.get("ORTSERVE_API_KEY")) is not None:
        keys = [line.strip() for line in lines.split("\n") if line.strip()]
        if not keys:
            raise UserError("ORTSERVE_API_KEY is empty. Give a key, or unset the variable.")
    if not all(map(str.isprintable, keys)):
        raise UserError("--api-key must be printable text on one line, as a header carries it.")
    return tuple(keys)


def _origin(given: str) -> str:
    origin = given.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
        raise UserError(
            f"--allow-origin takes * or a site with no path, such as https://example.com, "
            f"not {given!r}."
        )
    # A browser leaves the usual port out.
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _tls(cert: str | None, key: str | None, client_ca: str | None) -> Tls | None:
    for name, value in (("cert", cert), ("key", key), ("client-ca", client_ca)):
        variable = f"ORTSERVE_TLS_{name.upper().replace('-', '_')}"
        # The parser takes an empty variable for an absent one, which would leave the server open.
        if value == "" or (value is None and variable in os.environ):
            raise UserError(f"--tls-{name} or {variable} is empty. Give a file, or leave it out.")
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise UserError("TLS needs both --tls-cert and --tls-key.")
    return Tls(
        os.path.abspath(cert), os.path.abspath(key), client_ca and os.path.abspath(client_ca)
    )


_SIZE: dict[str, Any] = {"parser": _size, "metavar": "SIZE"}
_PORT: dict[str, Any] = {"min": 0, "max": 65535, "metavar": "PORT"}
_COUNT: dict[str, Any] = {"min": 1, "max": 1024, "metavar": "N"}


def serve(
    models: Models,
    host: Annotated[
        str, _flag("host", "The address to listen on. 0.0.0.0 lets other machines in.")
    ] = _DEFAULT.host,
    port: Annotated[int, _flag("port", "The port for HTTP.", **_PORT)] = _DEFAULT.port,
    grpc_port: Annotated[
        int | None, _flag("grpc-port", "Also serve Triton's gRPC service here.", **_PORT)
    ] = None,
    device: Annotated[
        str, _flag("device", "auto, cpu, cuda, or a list such as cuda:0,2.")
    ] = "auto",
    workers: Annotated[
        int | None,
        _flag(
            "workers",
            "Processes that run the models. By default the GPUs or cores decide.",
            **_COUNT,
        ),
    ] = None,
    http_workers: Annotated[
        int | None,
        _flag(
            "http-workers", "Processes that answer clients. By default the cores decide.", **_COUNT
        ),
    ] = None,
    precision: Annotated[Precision, _flag("precision", PRECISION_HELP)] = "fp32",
    deadline_ms: Annotated[
        float,
        _flag(
            "deadline-ms",
            "How long a request that states no deadline may wait for each answer of a model.",
            min=0.001,
            max=1e10,
            metavar="MS",
        ),
    ] = _DEFAULT.deadline * 1e3,
    shutdown_delay: Annotated[
        float,
        _flag(
            "shutdown-delay",
            "Go on serving this long after SIGTERM, while clients move to other replicas.",
            min=0,
            max=86400,
            metavar="SECONDS",
        ),
    ] = _DEFAULT.shutdown_delay,
    memory: Annotated[
        int | None,
        _flag(
            "memory",
            "Memory for requests in flight. By default 2GiB or more, but at most a quarter "
            "of the container's.",
            **_SIZE,
        ),
    ] = None,
    max_body: Annotated[
        int,
        _flag(
            "max-body",
            "The largest body of a request, also after decompression.",
            show_default="256MiB",
            **_SIZE,
        ),
    ] = _DEFAULT.max_body,
    model_memory: Annotated[
        int | None,
        _flag(
            "model-memory", "Memory for each worker's models, which then load on demand.", **_SIZE
        ),
    ] = None,
    cache_size: Annotated[
        int,
        _flag(
            "cache-size",
            "Disk space for exports and rewritten models.",
            show_default="20GiB",
            **_SIZE,
        ),
    ] = _DEFAULT.cache_size,
    keep_going: Annotated[
        bool, _flag("keep-going", "Start even if some models cannot load.")
    ] = False,
    allow_bucket_code: Annotated[
        bool, _flag("allow-bucket-code", "Run Python code that came from a bucket.")
    ] = False,
    api_key: Annotated[
        list[str] | None,
        # Not a `_flag`: the parser would split the variable at spaces, which a key may hold.
        Option(
            "--api-key",
            help="A bearer token for every route but health. Repeat it for several, "
            "or give one a line in ORTSERVE_API_KEY.",
            metavar="KEY",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        _flag(
            "allow-origin",
            "Let this site's pages call the server. Repeat it for several; * is any.",
            metavar="ORIGIN",
        ),
    ] = None,
    tls_cert: Annotated[
        str | None,
        _flag("tls-cert", "Serve only TLS, with this PEM certificate chain.", metavar="FILE"),
    ] = None,
    tls_key: Annotated[
        str | None, _flag("tls-key", "The certificate's private key.", metavar="FILE")
    ] = None,
    tls_client_ca: Annotated[
        str | None,
        _flag("tls-client-ca", "Clients need a certificate from one of these CAs.", metavar="FILE"),
    ] = None,
    allow_model_control: Annotated[
        bool, _flag("allow-model-control", "Let clients load and unload the repository's models.")
    ] = False,
    watch: Annotated[bool, _flag("watch", "Reload a model when its files change.")] = False,
    metrics_port: Annotated[
        int | None, _flag("metrics-port", "Also serve /metrics here, with no key.", **_PORT)
    ] = None,
    triton_metrics: Annotated[bool, _flag("triton-metrics", "Add Triton's nv_* series.")] = False,
    log_level: Annotated[LogLevel, _flag("log-level", "debug logs every request.")] = "info",
    log_format: Annotated[
        LogFormat, _flag("log-format", "How each line of the log is written.")
    ] = "text",
) -> None:
    """Serve models over HTTP, and over gRPC if asked."""
    from ortserve.app.supervision import server

    if memory is not None and memory < MIB:
        raise UserError(f"--memory must be at least 1MiB, not {size_text(memory)}.")
    for flag, number in (("--deadline-ms", deadline_ms), ("--shutdown-delay", shutdown_delay)):
        if number != number:
            raise UserError(f"{flag} must be a number.")
    settings = Settings(
        host=host,
        port=port,
        grpc_port=grpc_port,
        device=device,
        workers=workers,
        http_workers=http_workers,
        precision=precision,
        deadline=deadline_ms / 1e3,
        shutdown_delay=shutdown_delay,
        memory=memory,
        max_body=max_body,
        api_keys=_keys(api_key),
        allow_origins=tuple(map(_origin, allow_origin or ())),
        tls=_tls(tls_cert, tls_key, tls_client_ca),
        model_memory=model_memory,
        cache_size=cache_size,
        keep_going=keep_going,
        allow_bucket_code=allow_bucket_code,
        allow_model_control=allow_model_control,
        watch=watch,
        metrics_port=metrics_port,
        triton_metrics=triton_metrics,
        logs=LogStyle(log_level, log_format == "json"),
    )
    server.serve(models, settings)
