"""`--allow-origin`, from a real browser on another origin."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.graphs import save, scale
from tests.serving import ortserve, serving

COUNTER = """
async def predict(models, count: int):
    for number in range(count):
        yield number
"""
CALL = """async ([url, key, row]) => {
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const options = row ? { method: "POST", body: JSON.stringify({ instances: [row] }) } : {};
  const reply = await fetch(url, { headers, ...options }).catch(() => null);
  return reply && [reply.status, reply.headers.has("x-request-id"), await reply.text()];
}"""


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    root = tmp_path_factory.mktemp("origins")
    (root / "counter").mkdir()
    (root / "counter/pipeline.py").write_text(COUNTER)
    flags = "--api-key", "k", "--allow-origin", f"HTTP://127.0.0.1:{site}/"
    with serving(save(scale(2), root / "m.onnx"), root / "counter", *flags) as server:
        yield server


def test_only_a_listed_origin_reads_answers_errors_and_streams(browser, server, site):
    with browser.new_context() as tabs:
        page = tabs.new_page()

        def call(path, key="k", row=None):
            return page.evaluate(CALL, [server.url + path, key, row])

        page.goto(f"http://127.0.0.1:{site}")
        answer = [200, True, '{"predictions":[[2.0,4.0,6.0,8.0]]}']
        for _ in range(2):
            assert call("/v1/models/m:predict", row=[1, 2, 3, 4]) == answer
        assert call("/v1/models/m:predict", "wrong", [1, 2, 3, 4])[0] == 401
        assert call("/v1/models/m:predict", row=[1])[0] == 400
        assert call("/v1/models/counter:predict", row={"count": 2})[2].startswith("data: 0\n")
        assert call("/v1/models")[0] == 200
        page.goto(f"http://localhost:{site}")
        assert call("/v1/models/m:predict", row=[1, 2, 3, 4]) is None
        assert call("/v1/models") is None


def test_what_is_no_origin_is_refused_at_the_start():
    result = ortserve("serve", "m.onnx", "--allow-origin", "example.com/app")
    assert "such as https://example.com" in " ".join(result.stderr.split())
