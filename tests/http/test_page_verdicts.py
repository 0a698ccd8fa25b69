"""What the live page says of errors, latency, bursts and loads is what happened."""

import contextlib
import json
import re
import socket

import numpy as np
import pytest
from playwright.sync_api import expect

from tests import rpc, traps
from tests.graphs import lookup_table, save, scale
from tests.http.browsing import PHONE, is_as_wide_as_a_phone, visiting
from tests.serving import infer_body, serving

NAP = """
import asyncio

async def predict(models, seconds: float) -> float:
    await asyncio.sleep(seconds)
    return 1 / seconds
"""
NARROW = "max_batch_size: 1 dynamic_batching { default_queue_policy { max_queue_size: 40 } }"
KEEP_HEADLINES = """(headline) => {
    const seen = [];
    new MutationObserver(() => seen.push(headline.textContent)).observe(headline, { childList: 1 });
    return seen;
}"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("verdicts")
    traps.write_trap(root, merged=False)
    (root / "nap").mkdir()
    (root / "nap/pipeline.py").write_text(NAP)
    for name in ("one", "two"):
        save(lookup_table(1, 16), root / f"{name}.onnx")
    for name in ("aging", "broken"):
        save(scale(2), root / name / "3/model.onnx")
    (root / "broken/3/model.onnx").write_text("not a model")
    save(scale(2), root / "narrow/1/model.onnx")
    (root / "narrow/config.pbtxt").write_text(NARROW)
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = "--keep-going", "--allow-model-control", "--model-memory", "24MiB"
    with serving(*root.iterdir(), *flags, grpc=True) as server:
        yield server


@pytest.fixture(scope="module")
def page(browser, server):
    with visiting(browser, server, viewport=PHONE) as page:
        yield page


def keep_sending(page, send, selector, pattern):
    """The page speaks of the last few seconds, so the traffic lasts until it has been seen."""
    for _ in range(100):
        send()
        if found := re.search(pattern, page.locator(selector).text_content()):
            return found
        page.wait_for_timeout(200)
    pytest.fail(page.locator("main").inner_text())


def nap(server, seconds):
    return server.http.post("/v1/models/nap:predict", json={"instances": [{"seconds": seconds}]})


def test_the_p99_is_within_a_tenth_of_the_slowest_answer(page, server):
    nap(server, 0).read()
    times = []

    def send():
        times.append(nap(server, 1.1).elapsed.total_seconds())

    shown = keep_sending(page, send, "#p99", r"([\d.]+) s")
    assert 1.1 * 0.97 <= float(shown[1]) <= max(times) * 1.03


@pytest.mark.parametrize(
    ("path", "headline", "cause"),
    [
        ("/v1/models/nap:predict", "500 from nap", "own code failed"),
        ("/v1/models/<b>:predict", "404.", "No such model or route"),
        ("/v1/model/nap", "404.", "No such model or route"),
    ],
)
def test_errors_come_first_with_their_model(page, server, path, headline, cause):
    def send():
        for _ in range(5):
            server.http.post(path, json={"instances": [{"seconds": 0}]})

    words = rf"(?s)get an error, most often {re.escape(headline)}.*{re.escape(cause)}"
    keep_sending(page, send, "#verdict", words)
    expect(page.locator("#verdict")).to_have_class("card bad")
    expect(page.locator("#problem-list li").first).to_contain_text(headline[:3])
    assert is_as_wide_as_a_phone(page)


def test_no_request_is_quoted_to_other_clients(server):
    secret = "private-words"
    tensor = {"name": secret, "shape": [1, 4], "datatype": secret, "data": [secret]}
    for path, body, headers in [
        ("/v1/models/one:predict", {"instances": [[secret]]}, {}),
        ("/v2/models/one/infer", {"inputs": [tensor]}, {}),
        ("/v2/models/one/infer", {}, {"X-Model-Version": secret}),
        ("/v2/models/one/infer", {}, {"X-Priority": secret}),
        ("/v1/models/nap:predict", {"instances": [{secret: 1}]}, {}),
        (f"/v1/models/{secret}:predict", {}, {}),
        (f"/v2/repository/models/{secret}/load", {}, {}),
        ("/v2/repository/models/two/load", {"parameters": {"config": f'{{"{secret}": 1}}'}}, {}),
        ("/v1/embeddings", {"model": secret, "input": "a"}, {}),
        (f"/{secret}", {}, {}),
    ]:
        assert server.http.post(path, json=body, headers=headers).status_code >= 400, path
    server.http.post(f"/v2/repository/models/{secret}/unload")
    with rpc.channel(server) as channel:
        assert secret in rpc.status_of(channel, "ModelInfer", rpc.request(secret))[1]
    status = server.http.get("/status")
    assert {400, 404} <= {each["status"] for each in status.json()["recent"]["errors"]}
    assert secret not in status.text
    for path in ("/metrics", "/v2/models/stats", "/openapi.json"):
        assert secret not in server.http.get(path).text, path
    assert secret not in server.http.post("/v2/repository/index").text


def test_a_form_keeps_its_text_until_a_reload_changes_the_request(page, server, root):
    row = page.locator("details", has=page.locator("summary", has_text="aging"))
    row.locator("summary").click()
    row.get_by_label("JSON").fill("typed")
    row.locator("summary").click()
    with page.expect_response("**/page/example*") as asked:
        row.locator("summary").click()
    asked.value.finished()
    # The page has read that answer by the time that it has made two more polls.
    for _ in range(2):
        page.wait_for_event("response", lambda reply: reply.url.endswith("/status"))
    expect(row.get_by_label("JSON")).to_have_value("typed")
    for width in (2, 4):
        (root / "aging/3/model.onnx").unlink()
        save(scale(2, ("batch", width)), root / "aging/3/model.onnx")
        assert server.http.post("/v2/repository/models/aging/load").status_code == 200
        expect(row.get_by_label("JSON")).to_have_value(
            re.compile(rf"^([^,]*,){{{width - 1}}}[^,]*$")
        )
    row.locator("summary").click()


def test_a_failed_load_or_reload_has_a_row_with_its_state_version_and_cause(page, server, root):
    server.infer("aging", x=np.ones((1, 4), "f4"))
    (root / "aging/3/model.onnx").unlink()
    (root / "aging/3/model.onnx").write_text("half a copy")
    assert server.http.post("/v2/repository/models/aging/load").status_code == 400
    assert server.http.get("/v2/models/broken").status_code == 503
    models = {each["name"]: each for each in server.http.get("/status").json()["models"]}
    for name, state in (("broken", "failed"), ("aging", "ready, last load failed")):
        row = page.locator("summary", has_text=name)
        expect(row.get_by_text(state, exact=True)).to_be_visible()
        expect(row.get_by_text("version 3", exact=True)).to_be_visible()
        expect(row.locator(".cause")).to_be_visible()
        expect(row.locator(".cause")).to_have_text(models[name]["reason"])
        assert "model.onnx" in models[name]["reason"]
    expect(page.locator("#problems")).to_contain_text("aging version 3 still serves")
    assert is_as_wide_as_a_phone(page)


def test_residency_and_grpc_have_their_figures(page, server):
    with rpc.channel(server) as channel:
        for name in ("one", "two"):
            message = rpc.request(name, x=np.ones((1, 1), "i8"))
            rpc.stub(channel).ModelInfer(message)
        keep_sending(page, lambda: rpc.stub(channel).ModelInfer(message), "#grpc-rate", "[1-9]")
    expect(page.locator("#grpc")).to_contain_text(f"Port {server.grpc_address.split(':')[1]}")
    evictions = int(traps.metric(server, "ortserve_model_evictions_total"))
    assert evictions
    expect(page.locator("#loads")).to_contain_text(f"evictions {evictions}")
    expect(page.locator("#memory-bars")).to_contain_text(re.compile(r"of 24 MiB1[6-9][.\d]* MiB"))
    expect(page.locator("#gpus")).to_be_hidden()


def post_without_waiting(server, clients, model, **inputs):
    body = json.dumps(infer_body(**inputs))
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
    client = clients.enter_context(socket.create_connection(("127.0.0.1", server.port)))
    client.sendall(f"{head}X-Deadline-Ms: 600000\r\n\r\n{body}".encode())


def test_neither_end_of_an_overload_is_put_down_to_the_deadline(page, server):
    """A frozen worker holds the first moment still: a full queue, and figures that show none."""
    x, headline = np.ones((1, 4), "f4"), page.locator("#bottleneck")
    server.infer("narrow", x=x)
    expect(headline).to_have_text("No bottleneck: idle")
    seen = headline.evaluate_handle(KEEP_HEADLINES)
    (worker,) = server.children("workers")
    with contextlib.ExitStack() as clients:

        def send(count=2):
            for _ in range(count):
                post_without_waiting(server, clients, "narrow", x=x)

        worker.suspend()
        clients.callback(worker.resume)
        send(50)
        keep_sending(page, send, "#verdict", r"(?s)backlog.*% of requests are refused or late")
    expect(headline).to_have_text("No bottleneck: idle")
    assert "Bottleneck: backlog" in seen.json_value()
    assert "Bottleneck: deadline" not in seen.json_value()


def test_after_a_burst_the_headline_agrees_with_the_load_beside_it(page, server):
    def inputs(code):
        return {"x": np.ones((1, 4), "f4"), "code": np.full((1, 1), code, "i4")}

    server.infer("trap", **inputs(traps.FINE))
    with contextlib.ExitStack() as clients:
        for _ in range(80):
            post_without_waiting(server, clients, "trap", **inputs(traps.SLOW // 3))
            page.wait_for_timeout(5)
        keep_sending(page, list, "#verdict", r"(?s)the queue still holds \d+.*0\.0\d load")
    expect(page.locator("#explanation")).not_to_contain_text("the queue still holds")
    expect(page.locator("#explanation")).not_to_contain_text("is the limit")


def test_each_gpu_has_the_figures_that_it_reports(browser, server):
    whole = {"index": 0, "utilization": 0.93, "memory_used": 20 << 30, "memory_total": 80 << 30}
    sliced = {"index": 1, "utilization": None, "memory_used": 512 << 20, "memory_total": 10 << 30}
    gpus = [whole | {"power_watts": 412.3}, sliced | {"power_watts": None}]
    status = server.http.get("/status").json() | {"gpus": gpus}
    with visiting(browser, server, viewport=PHONE) as page:
        page.route("**/status", lambda route: route.fulfill(json=status))
        expect(page.locator("#gpu-bars")).to_have_text(
            "GPU 0 412 W93%GPU 0 memory of 80 GiB20 GiBGPU 1 memory of 10 GiB512 MiB"
        )
        assert is_as_wide_as_a_phone(page)
