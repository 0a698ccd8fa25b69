"""With the garbage collector off, no route or call keeps anything, however its request ends."""

import base64
import contextlib
import io
import json
import socket
import time

import httpx
import numpy as np
import pytest
from PIL import Image

from ortserve.app.settings import MIB
from ortserve.app.tasks import all_endpoints
from tests import rpc, speech
from tests.generation import unpack
from tests.graphs import save, scale
from tests.models.layouts import write
from tests.serving import infer_body, serving, wait_until
from tests.tasks import hub_models
from tests.tasks.test_speech import write_voice

SIZE = 2 * MIB
ROUNDS = 2
LEAK = ROUNDS * SIZE // 2
PROBE = """
import ctypes, gc, sys

gc.disable()

class Heap(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]

async def predict(models, unused: int) -> int:
    # What is in use. The resident size would also count what the allocators keep for later.
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Heap
    sizes = mallinfo().sizes
    return sizes[4] + sizes[7] + 64 * sys.getallocatedblocks()
"""
CALLER = """
import asyncio

async def predict(models, text: str) -> float:
    rows = [[float(word)] for word in text.split()]
    both = await asyncio.gather(*(models["triple"](x=[row]) for row in rows))
    return float(both[0]["y"][0, 0])
"""
X = np.ones((1, SIZE // 4), "f4")
TEXT = "ada met good" + " " * 200_000


def as_json(body):
    return {"content": json.dumps(body).ljust(SIZE).encode()}


def as_form(file, **fields):
    request = httpx.Request("POST", "/", files={"file": file}, data=fields)
    return {"content": request.read(), "headers": {"content-type": request.headers["content-type"]}}


def picture():
    Image.new("RGB", (800, 800), "red").save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def recording():
    samples = speech.samples_of("go-forward")
    return speech.encode(samples).ljust(SIZE, b"\0")


def cases():
    """For each: its route, its model, a good request, and one whose fault shows late."""
    tensors = infer_body(x=X)
    misshapen = {"inputs": [tensors["inputs"][0] | {"shape": [2, X.size]}]}
    rows, bad_rows = {"instances": X.tolist()}, {"instances": [[*X[0].tolist(), "a"]]}
    for version in ("", "/versions/{version}"):
        yield f"/v2/models/{{name}}{version}/infer", "triple", tensors, misshapen
        yield f"/v1/models/{{name}}{version}:predict", "triple", rows, bad_rows
    predict, hub = "/v1/models/{name}:predict", "/models/{name}"
    yield predict, "caller", *({"instances": [{"text": t}]} for t in ("1 2" + TEXT[12:], TEXT))
    for name in ("mood", "names"):
        yield hub, name, {"inputs": TEXT}, {"inputs": TEXT, "parameters": {"unheard_of": 1}}
        yield predict, name, {"instances": [TEXT]}, {"instances": [TEXT, 1]}
    asked = {"question": "who?", "context": TEXT}
    yield hub, "reader", {"inputs": asked}, {"inputs": asked | {"question": ""}}
    image = picture()
    yield hub, "colours", {"content": image}, {"content": image[:-99]}
    yield hub, "colours", as_form(image), as_form(image[:-99])
    yield predict, "colours", as_form(image), as_form(image[:-99])
    encoded = [base64.b64encode(each).decode() for each in (image, image[:-99])]
    yield predict, "colours", {"instances": encoded[:1]}, {"instances": encoded}
    yield "/v1/embeddings", "", {"input": [TEXT, "bad"]}, {"input": [TEXT], "dimensions": 999}
    yield "/embed", "", {"inputs": [TEXT, "bad"]}, {"inputs": [TEXT], "dimensions": 999}
    yield "/predict", "", {"inputs": TEXT}, {"inputs": [TEXT, 1]}
    for path, key in (
        ("/v1/rerank", "documents"),
        ("/v2/rerank", "documents"),
        ("/rerank", "texts"),
    ):
        yield path, "", {"query": "who", key: [TEXT, "bad"]}, {"query": "who", key: [TEXT, 1]}
    for stream in (False, True):
        few = {"max_tokens": 16, "stream": stream}
        yield "/v1/completions", "", {"prompt": "a", **few}, {"prompt": TEXT, **few}
        said = [{"messages": [{"role": "user", "content": each}], **few} for each in ("a", TEXT)]
        yield "/v1/chat/completions", "", *said
    yield "/v1/responses", "", *({"input": each, "max_output_tokens": 16} for each in ("a", TEXT))
    yield "/embed_sparse", "", {"inputs": [TEXT, "bad"]}, {"inputs": [TEXT, 1]}
    yield "/tokenize", "", *({"model": "vectors", "inputs": each} for each in (TEXT, [TEXT, 1]))
    # A codec is left in a cycle of PyAV's own: see app/audio/cycles.py.
    yield (
        "/v1/audio/speech",
        "",
        *(
            {"input": each, "voice": "up", "response_format": "pcm"}
            for each in ("go on. " * 50, TEXT)
        ),
    )
    sound = recording()
    for path in ("/v1/audio/transcriptions", "/v1/audio/translations"):
        yield path, "", as_form(sound, language="en"), as_form(bytes(SIZE))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("flat")
    save(scale(3, ("batch", "width")), root / "triple.onnx")
    hub_models.counter(root / "mood", "sad", "glad", good=[0, 1], bad=[1, 0])
    hub_models.counter(root / "ranker", "fit", good=[1], bad=[-1])
    hub_models.names(root / "names")
    hub_models.reader(root / "reader")
    hub_models.decoder(root / "vectors")
    hub_models.colours(root / "colours")
    write(root / "probe", {"pipeline.py": PROBE})
    write(root / "caller", {"pipeline.py": CALLER})
    hub_models.sparse(root / "sparse")
    unpack("llama", root)
    models = *root.iterdir(), write_voice(tmp_path_factory.mktemp("voice")), speech.WHISPER
    with serving(*models, "--http-workers", 1, grpc=True) as server:
        yield server


def in_use(server):
    """Of the HTTP process, once it counts nothing as held."""
    wait_until(lambda: not server.http.get("/status").json()["ingresses"][0]["bytes_held"], 20)
    reply = server.http.post("/v1/models/probe:predict", json={"instances": [{"unused": 0}]})
    return reply.json()["predictions"][0]


@contextlib.contextmanager
def frozen_worker(server):
    (worker,) = server.children("workers")
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def growth(server, one_round):
    """A thread may still be working for a request that has ended, so this waits for its memory."""
    one_round()
    before = in_use(server)
    for _ in range(ROUNDS):
        one_round()
    with contextlib.suppress(AssertionError):
        wait_until(lambda: in_use(server) - before < LEAK, 10)
    return in_use(server) - before


def hang_up(server, path, request, share, pause):
    body, headers = request["content"], request.get("headers", {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"POST {path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n{lines}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(head.encode() + body[: int(len(body) * share)])
        time.sleep(pause)


def test_every_route(server):
    tried, grown = set(), {}
    for route, name, *bodies in cases():
        path = route.format(name=name, version=1)
        good, bad = (body if "content" in body else as_json(body) for body in bodies)

        def one_round(path=path, good=good, bad=bad):
            reply = server.http.post(path, **good)
            assert reply.status_code == 200, (path, reply.text[:300])
            assert server.http.post(path, **bad).status_code >= 400, path
            with frozen_worker(server):
                for share, pause in ((0.5, 0), (1, 0), (1, 0.05)):
                    hang_up(server, path, good, share, pause)
                hurried = good.get("headers", {}) | {"x-deadline-ms": "50"}
                late = server.http.post(path, content=good["content"], headers=hurried)
                assert late.status_code in (429, 504) or path == "/tokenize", path

        tried.add(route)
        grown[path, len(grown)] = growth(server, one_round)
    assert {case: size for case, size in grown.items() if size > LEAK} == {}
    assert tried == {endpoint.path for endpoint in all_endpoints()}


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
@pytest.mark.parametrize("typed", [False, True])
def test_inference_over_grpc(server, method, typed):
    good, bad = rpc.request("triple", typed, x=X), rpc.request("triple", typed, x=X)
    bad.inputs[0].shape[0] = 2
    strict = {"metadata": [("triton_grpc_error", "true")]}

    def one_round():
        with rpc.channel(server) as channel:
            assert rpc.status_of(channel, method, good)[0] == "OK"
            assert rpc.status_of(channel, method, bad, **strict)[0] == "INVALID_ARGUMENT"
            calling = channel.stream_stream(rpc.SERVICE + method)
            with frozen_worker(server):
                call = calling(iter([good.SerializeToString()]))
                time.sleep(0.05)
                call.cancel()
                assert rpc.status_of(channel, method, good, timeout=0.05, **strict)[0] != "OK"
            # Its replies are never read.
            count = 6 if method == "ModelStreamInfer" else 1
            call = calling(iter([good.SerializeToString()] * count))
            time.sleep(0.1)
            call.cancel()

    assert growth(server, one_round) < LEAK


def test_every_other_grpc_call_and_control_route(server):
    service = rpc.pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    methods = [name for name in service.methods_by_name if "Infer" not in name]
    methods += ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]
    methods += ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
    # A field that no request has, which is skipped; and bytes that are no message.
    messages = rpc.pb.ModelInferRequest(raw_input_contents=[bytes(MIB // 2)]), b"\xff" * (MIB // 2)
    paths = ["/v2/repository/index", "/v2/repository/models/triple/load", "/no/such/route"]

    def one_round():
        with rpc.channel(server) as channel:
            for method in methods:
                rpc.status_of(channel, method, messages[0], timeout=0.2)
                assert rpc.status_of(channel, method, messages[1])[0] == "INVALID_ARGUMENT", method
                assert rpc.status_of(channel, method, bytes(SIZE))[0] == "RESOURCE_EXHAUSTED"
        for path in paths:
            for body in (b"{}".ljust(MIB), b"[".ljust(MIB)):
                assert server.http.post(path, content=body).status_code < 500
                hang_up(server, path, {"content": body}, 1, 0)

    assert growth(server, one_round) < LEAK


def test_a_stream_that_is_not_read_stays_within_the_memory(tmp_path):
    message = rpc.request("triple", x=X)
    model = save(scale(3, ("batch", "width")), tmp_path / "triple.onnx")
    with serving(model, "--memory", "64MiB", grpc=True) as server, rpc.channel(server) as channel:

        def held():
            return server.http.get("/status").json()["ingresses"][0]["bytes_held"]

        def slowly():
            for _ in range(100):
                yield message
                time.sleep(0.02)

        replies = rpc.stub(channel).ModelStreamInfer(slowly())
        wait_until(lambda: held() > 32 * MIB)
        time.sleep(0.5)
        assert held() <= 64 * MIB
        assert server.infer("triple", x=X[:, :20_000])["y"].min() == 3
        assert [rpc.arrays(each.infer_response)["y"].min() for each in replies] == [3] * 100
        wait_until(lambda: not held())
