"""Spans from a real server, as a collector receives them."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from time import time_ns

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.serving import serving, wait_until
from tests.traps import BRIEF, assert_right, metric, post, write_trap

PARENT = "00f067aa0ba902b7"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.export = self.path, self.headers, attributes(batch.resource)
            self.server.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def collecting():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


def exporting_to(port, **variables):
    endpoint = f"http://127.0.0.1:{port}"
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1", **variables}


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def traceparent(flags="01"):
    return {"traceparent": f"00-{os.urandom(16).hex()}-{PARENT}-{flags}"}


def spans_of(collector, headers):
    trace = headers["traceparent"].split("-")[1]
    return [span for span in collector.spans if span.trace_id.hex() == trace]


def trace_of(collector, headers):
    """The server span, which is sent last, and its children by name."""
    wait_until(lambda: any(s.kind == Span.SPAN_KIND_SERVER for s in spans_of(collector, headers)))
    *children, root = spans_of(collector, headers)
    assert {child.parent_span_id for child in children} == {root.span_id}
    return root, {child.name: child for child in children}


@pytest.fixture(scope="module")
def trap(tmp_path_factory):
    return write_trap(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(trap, collector):
    variables = exporting_to(
        collector.server_port,
        OTEL_BSP_SCHEDULE_DELAY="20",
        OTEL_SERVICE_NAME="scoring",
        OTEL_EXPORTER_OTLP_HEADERS="x-tenant=blue",
    )
    with serving(trap, env=variables) as server:
        yield server


def test_a_request_joins_its_callers_trace_with_a_span_for_each_stage(server, collector):
    headers = traceparent() | {"tracestate": "shop=7", "x-request-id": "order-17"}
    ran = metric(server, "ortserve_stage_seconds_sum", stage="run")
    before = time_ns()
    assert_right(post(server.http, 2, BRIEF, headers=headers), 2)
    after = time_ns()
    ran = metric(server, "ortserve_stage_seconds_sum", stage="run") - ran

    root, stages = trace_of(collector, headers)
    assert root.name == "POST /v2/models/{name}/infer"
    assert (root.parent_span_id.hex(), root.trace_state) == (PARENT, "shop=7")
    assert root.status.code == Status.STATUS_CODE_UNSET
    assert attributes(root) == {
        "http.request.method": "POST",
        "http.route": "/v2/models/{name}/infer",
        "http.response.status_code": 200,
        "url.path": "/v2/models/trap/infer",
        "ortserve.model": "trap",
        "ortserve.model_version": "1",
        "ortserve.outcome": "ok",
        "ortserve.request_id": "order-17",
        "ortserve.rows": 1,
        "ortserve.deadline_seconds": 30,
    }
    assert list(stages) == ["decode", "queue", "run", "encode"]
    times = [(span.start_time_unix_nano, span.end_time_unix_nano) for span in stages.values()]
    assert all(first[0] <= first[1] == second[0] for first, second in pairwise(times))
    assert before < root.start_time_unix_nano == times[0][0]
    assert after > root.end_time_unix_nano == times[-1][1]
    assert (times[2][1] - times[2][0]) / 1e9 == pytest.approx(ran, abs=1e-6)
    path, sent, resource = collector.export
    assert (path, sent["x-tenant"], resource["service.name"]) == ("/v1/traces", "blue", "scoring")


@pytest.mark.parametrize(
    ("path", "route", "status"),
    [
        ("/v2/models/trap/versions/1/infer", "/v2/models/{name}/versions/{version}/infer", 400),
        ("/v1/models/absent:predict", "/v1/models/{name}:predict", 404),
        ("/v1/rerank", "/v1/rerank", 400),
    ],
)
def test_a_clients_mistake_is_traced_but_is_no_error(server, collector, path, route, status):
    headers = traceparent()
    reply = server.http.post(path, content=b"{", headers=headers)
    root, stages = trace_of(collector, headers)
    assert (root.name, list(stages)) == (f"POST {route}", ["decode"])
    assert attributes(root)["http.response.status_code"] == reply.status_code == status
    assert attributes(root)["ortserve.error"] == reply.json()["error"]
    assert root.status.code == Status.STATUS_CODE_UNSET


def test_a_missed_deadline_is_an_error_and_a_client_that_left_is_not(server, collector):
    late, left = traceparent() | {"x-deadline-ms": "1500"}, traceparent()
    (worker,) = server.children("workers")
    worker.suspend()
    try:
        assert post(server.http, 1, headers=late).status_code == 504
        with pytest.raises(httpx.ReadTimeout):
            post(server.http, 1, headers=left, timeout=httpx.Timeout(30, read=0.5))
        gone, _ = trace_of(collector, left)
    finally:
        worker.resume()
    root, stages = trace_of(collector, late)
    assert (root.status.code, list(stages)) == (Status.STATUS_CODE_ERROR, ["decode", "queue"])
    assert "1500 ms" in root.status.message and attributes(root)["error.type"] == "504"
    assert attributes(gone)["ortserve.outcome"] == "cancelled" and not gone.status.code
    wait_until(lambda: not server.http.get("/status").json()["ingresses"][0]["bytes_held"])


def test_the_callers_sampling_holds_and_a_broken_header_starts_a_new_trace(server, collector):
    unsampled, last = traceparent("00"), traceparent()
    broken = {"traceparent": b"00-\xff-nonsense", "x-request-id": "broken"}
    for headers in (unsampled, broken, last):
        assert_right(post(server.http, 1, headers=headers), 1)
    trace_of(collector, last)
    assert not spans_of(collector, unsampled)
    (fresh,) = (s for s in collector.spans if attributes(s).get("ortserve.request_id") == "broken")
    assert not fresh.parent_span_id


def test_shutdown_sends_the_spans_that_the_sampler_kept(trap):
    kept = traceparent()
    with collecting() as collector:
        variables = exporting_to(
            collector.server_port,
            OTEL_BSP_SCHEDULE_DELAY="3600000",
            OTEL_TRACES_SAMPLER="parentbased_always_off",
        )
        with serving(trap, env=variables) as server:
            for headers in (kept, {}):
                assert_right(post(server.http, 1, headers=headers), 1)
            assert not collector.spans
            server.process.terminate()
            assert server.process.wait(60) == 0
    assert len(spans_of(collector, kept)) == len(collector.spans) == 5
    assert collector.export[2]["service.name"] == "ortserve"


def test_a_silent_collector_stops_neither_serving_nor_shutdown(trap):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = exporting_to(silent.getsockname()[1], OTEL_EXPORTER_OTLP_TIMEOUT="3600")
        with serving(trap, env=variables) as server:
            assert_right(post(server.http, 1), 1)
            server.process.terminate()
            assert server.process.wait(60) == 0
            assert "the last spans are lost" in server.log()


def test_a_fault_in_the_settings_is_said_once_and_the_server_serves(trap, collector):
    variables = exporting_to(collector.server_port, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    with serving(trap, "--http-workers", 2, env=variables) as server:
        assert_right(post(server.http, 1), 1)
        (line,) = (line for line in server.log().splitlines() if "tracing" in line)
        assert "'grpc'" in line and "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf" in line


START = """
import os, sys
from ortserve.app.inference.tracing import start_tracing

def attempt(**variables):
    os.environ.update(variables)
    print(start_tracing(announce=True) is not None, "opentelemetry.sdk" in sys.modules)
    for name in variables:
        del os.environ[name]

endpoint = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": sys.argv[1]}
attempt()
attempt(OTEL_EXPORTER_OTLP_ENDPOINT="")
attempt(**endpoint, OTEL_SDK_DISABLED="True")
attempt(**endpoint, OTEL_TRACES_EXPORTER="none")
attempt(**endpoint, OTEL_TRACES_EXPORTER="zipkin")
attempt(OTEL_EXPORTER_OTLP_ENDPOINT=sys.argv[1].removeprefix("http://"))
sys.modules["opentelemetry.exporter"] = None
attempt(**endpoint)
del sys.modules["opentelemetry.exporter"]
attempt(**endpoint)
attempt(OTEL_TRACES_EXPORTER="otlp")
"""


def test_the_sdk_is_imported_only_when_the_variables_turn_tracing_on(collector):
    command = [sys.executable, "-c", START, f"http://127.0.0.1:{collector.server_port}"]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    done = subprocess.run(command, capture_output=True, text=True, env=clean)
    assert done.stdout.splitlines() == ["False False"] * 7 + ["True True"] * 2, done.stderr
    exporter, scheme, missing = done.stderr.splitlines()
    assert "'zipkin'" in exporter and "http://" in scheme and "[tracing]" in missing
