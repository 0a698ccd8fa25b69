"""OpenTelemetry spans for inference requests, made from a call's timestamps once it has ended.

OpenTelemetry's SDK is imported only when the standard variables ask for traces.
"""

import asyncio
import os
import threading
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from time import monotonic, time_ns

from ortserve.app.errors import Failed, RequestError
from ortserve.app.inference.call import Call
from ortserve.workers.ipc.logs import log

# A collector that is away must not hold up a shutdown for longer.
FLUSH_SECONDS = 3.0
_PROTOCOL = "http/protobuf"


def start_tracing(*, announce: bool) -> "Tracing | None":
    """None where tracing is off. A fault in its settings turns it off, and never stops serving."""
    endpoint = _otlp_setting("ENDPOINT")
    exporters = _setting("OTEL_TRACES_EXPORTER").lower() or ("otlp" if endpoint else "none")
    if exporters == "none" or _setting("OTEL_SDK_DISABLED").lower() == "true":
        return None
    try:
        _check(exporters, endpoint)
        tracing = Tracing()
    except ImportError:
        problem = "OpenTelemetry is not installed; install ortserve with its extra, [tracing]"
    except Exception as error:
        problem = str(error)
    else:
        if announce:
            log.info("tracing is on")
        return tracing
    if announce:
        log.error("tracing is off: %s", problem)
    return None


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _check(exporters: str, endpoint: str) -> None:
    if "otlp" not in map(str.strip, exporters.split(",")):
        raise ValueError(f"OTEL_TRACES_EXPORTER is {exporters!r}, and only otlp is supported")
    if (protocol := _otlp_setting("PROTOCOL").lower()) not in ("", _PROTOCOL):
        raise ValueError(
            f"the OTLP protocol is {protocol!r}; set OTEL_EXPORTER_OTLP_PROTOCOL={_PROTOCOL}, "
            "and give the collector's HTTP port, usually 4318"
        )
    if endpoint and not endpoint.lower().startswith(("http://", "https://")):
        raise ValueError("the OTLP endpoint must start with http:// or https://")


class Tracing:
    def __init__(self) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.version": version("ortserve")})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "ortserve"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("ortserve")
        self._propagator = propagate.get_global_textmap()
        self._fields = [(name, name.lower().encode()) for name in self._propagator.fields]
        self._trace = trace

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)
        if flush.is_alive():
            log.warning("the last spans are lost: the collector took over %g s", FLUSH_SECONDS)

    def record(
        self,
        call: Call,
        name: str,
        facts: Mapping[str, str | int],
        headers: Mapping[bytes, bytes],
        error: BaseException | None,
    ) -> None:
        """`facts` are the transport's own attributes."""
        ended, ended_ns, trace = monotonic(), time_ns(), self._trace

        def clock(moment: float) -> int:
            return ended_ns - round((ended - moment) * 1e9)

        carrier = {
            name: headers[key].decode("latin-1") for name, key in self._fields if key in headers
        }
        span = self._tracer.start_span(
            name,
            self._propagator.extract(carrier),
            trace.SpanKind.SERVER,
            facts,
            start_time=clock(call.started),
        )
        if not span.is_recording():
            return
        attributes = _request_attributes(call) | _ending_attributes(error)
        span.set_attributes(attributes)
        if "error.type" in attributes:
            span.set_status(trace.StatusCode.ERROR, str(attributes["ortserve.error"]))
        parent = trace.set_span_in_context(span)
        for stage, start, end in _stages(call, ended):
            self._tracer.start_span(stage, parent, start_time=clock(start)).end(clock(end))
        span.end(ended_ns)


def _request_attributes(call: Call) -> dict[str, str | int | float]:
    attributes: dict[str, str | int | float] = {
        "ortserve.rows": call.rows,
        "ortserve.deadline_seconds": round(call.deadline - call.started, 6),
    }
    if call.label:
        attributes["ortserve.model"] = call.label.name
        attributes["ortserve.model_version"] = call.label.version
    return attributes


def _ending_attributes(error: BaseException | None) -> dict[str, str | int | float]:
    if error is None:
        return {"ortserve.outcome": "ok"}
    if isinstance(error, asyncio.CancelledError):
        return {"ortserve.outcome": "cancelled"}
    known = error if isinstance(error, RequestError) else Failed("internal error; see the log")
    attributes: dict[str, str | int | float] = {
        "ortserve.outcome": known.outcome,
        # A lone surrogate from a client would make the whole batch of spans unsendable.
        "ortserve.error": str(known)[:1000].encode(errors="backslashreplace").decode(),
    }
    # By OpenTelemetry's conventions, a 4xx is not the server's error.
    if known.status >= 500:
        attributes["error.type"] = str(known.status)
    return attributes


def _stages(call: Call, ended: float) -> Iterator[tuple[str, float, float]]:
    """The stages that the request reached, end to end, divided as the metrics divide them."""
    yield "decode", call.started, call.submitted or ended
    if call.answered:
        running = max(call.submitted, call.answered - call.run_seconds)
        yield "queue", call.submitted, running
        yield "run", running, call.answered
        yield "encode", call.answered, ended
    elif call.submitted:
        yield "queue", call.submitted, ended
