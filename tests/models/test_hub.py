"""Against a stand-in for the Hub on loopback, through the real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from app.errors import UserError
from tests.graphs import scale
from tests.models.layouts import encoder, entry, save_with_external_weights, write

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        folder = self.server.folder
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if "/team/net" not in path:
            self.answer(404, b"", "RepoNotFound")
        elif "/revision/" in path and not path.endswith(("/main", "/v2")):
            self.answer(404, b"", "RevisionNotFound")
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": 1, "oid": "0" * 40} for n in files]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "team/net", "sha": COMMIT}).encode())
        elif name in files:
            self.answer(200, files[name].read_bytes())
        else:
            self.answer(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = write(tmp_path / "hub", {".gitattributes": "*.onnx filter=lfs"})
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched(found):
    files = (path for path in Path(found.folder).rglob("*") if path.is_file())
    return {str(path.relative_to(found.folder)) for path in files} - {".gitattributes"}


def test_only_what_the_task_needs_is_fetched_and_never_python(hub):
    needed = {
        "onnx/model.onnx": encoder(),
        "tokenizer.json": {"version": "1.0"},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    }
    others = ["onnx/model_int8.onnx", "model.safetensors", "pipeline.py", "model.yaml"]
    write(hub.folder, needed | dict.fromkeys(others, "unwanted"))
    found = entry("hf://team/net")
    assert fetched(found) == set(needed)
    assert (found.name, found.task) == ("net", "embeddings")
    assert found.load_spec.reductions[0].kind == "first_token"
    # Another program may fetch the rest into the same cache.
    write(Path(found.folder), {"pipeline.py": "", "model.yaml": "task: pipeline"})
    assert entry("hf://team/net") == found


def test_external_weights_come_along_and_the_cache_serves_offline(hub, monkeypatch):
    save_with_external_weights(hub.folder / "fp32/big.onnx", location="any name.bin")
    write(hub.folder, {"onnx/model.onnx": scale(1)})
    found = entry("mine=hf://team/net@v2/fp32/big.onnx")
    assert (found.name, fetched(found)) == ("mine", {"fp32/big.onnx", "fp32/any name.bin"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert entry("mine=hf://team/net@v2/fp32/big.onnx") == found
    with pytest.raises(UserError, match="not in the cache, and HF_HUB_OFFLINE is set"):
        entry("hf://team/net@v2")


def test_the_cache_serves_when_the_hub_refuses(hub, monkeypatch):
    write(hub.folder, {"model.onnx": scale(1)})
    found = entry("hf://team/net")
    assert fetched(found) == {"model.onnx"}
    monkeypatch.setattr(Hub, "do_GET", lambda self: self.answer(403, b""))
    assert entry("hf://team/net") == found


def test_whisper_takes_its_two_graphs(hub):
    graphs = dict.fromkeys(["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"], scale(1))
    needed = graphs | {"config.json": {"model_type": "whisper"}, "generation_config.json": {}}
    write(hub.folder, needed | {"onnx/decoder_model.onnx": scale(2)})
    found = entry("hf://team/net")
    assert (found.task, fetched(found)) == ("transcription", set(needed))


@pytest.mark.parametrize(
    ("address", "files", "message"),
    [
        ("hf://team/other", [], "does not exist, or needs an HF_TOKEN"),
        ("hf://team/net@v9", [], "no such revision"),
        ("hf://team/net", ["model.safetensors"], "holds no ONNX file"),
        ("hf://team/net", ["a.onnx", "b.onnx"], "add one of these to the address: .*a.onnx"),
        ("hf://team/net/c.onnx", ["a.onnx"], "has no c.onnx"),
        ("hf://team/net/../../c.onnx", [], "inside the model's folder"),
    ],
)
def test_a_wrong_address_is_explained(hub, address, files, message):
    write(hub.folder, dict.fromkeys(files, scale(1)))
    with pytest.raises(UserError, match=message) as raised:
        entry(address)
    assert "\n" not in str(raised.value)


def test_weights_that_the_hub_lacks_are_named(hub):
    save_with_external_weights(hub.folder / "model.onnx")
    (hub.folder / "weights.bin").unlink()
    with pytest.raises(UserError, match=r"lacks the file 'weights\.bin'"):
        entry("hf://team/net")
