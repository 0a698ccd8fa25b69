"""The models and requests that the serving benchmarks share."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download

from benchmarks import networks
from benchmarks.answers import is_right
from ortserve.app.bench.generator import http_request
from ortserve.app.bench.inputs import encode
from ortserve.workers.ipc.load_spec import Reduction
from ortserve.workers.reductions import append_reductions
from tests.graphs import build, constant, node, save, tensor

CACHE = Path(__file__).parent.parent / ".cache"
INFER = "/v2/models/model/infer"


@dataclass
class Workload:
    title: str
    # Every file is called model.onnx, so every server serves it as "model".
    path: Path
    feeds: list[dict[str, np.ndarray]]
    binary: bool
    tolerance: float = 1e-3

    @functools.cached_property
    def expected(self):
        session = open_session(self.path, threads=len(os.sched_getaffinity(0)))
        names = [output.name for output in session.get_outputs()]
        return [dict(zip(names, session.run(names, feed), strict=True)) for feed in self.feeds]

    def requests(self, url, wrap=lambda *request: request, **headers):
        bodies = (wrap(*encode(feed, self.binary)) for feed in self.feeds)
        return [http_request(url, body, own | headers) for body, own in bodies]

    def check(self, url, wrap=lambda *request: request):
        """Every request once, several at a time so that batches form."""

        def ask(feed, expected):
            body, headers = wrap(*encode(feed, self.binary))
            response = client.post(url, content=body, headers=headers)
            if response.status_code != 200:
                raise RuntimeError(f"{url} answered {response.status_code}: {response.text[:300]}")
            if not is_right(response.content, response.headers, expected, self.tolerance):
                raise RuntimeError(f"{url} gave a wrong answer")

        with httpx.Client(timeout=120, trust_env=False) as client, ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, self.feeds, self.expected))


def open_session(path, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _model(name, write):
    path = CACHE / "models" / name / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path.with_name("partial"))
        path.with_name("partial").rename(path)
    return path


def tiny():
    rng = np.random.default_rng(0)
    model = build(
        [node("MatMul", ["x", "weights"], ["y"])],
        [tensor("x", "FP32", ["batch", 16])],
        [tensor("y", "FP32", ["batch", 4])],
        [constant("weights", rng.standard_normal((16, 4)))],
    )
    feeds = [{"x": rng.random((1, 16), "f4")} for _ in range(64)]
    return Workload("Tiny model", _model("tiny", lambda path: save(model, path)), feeds, False)


def minilm(pooled):
    def write(path):
        model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        mean = Reduction(
            name="pooled", source="last_hidden_state", kind="mean", axes=(1,), mask="attention_mask"
        )
        save(append_reductions(model, [mean]) if pooled else model, path)

    rng = np.random.default_rng(0)
    # Sentences: lognormal lengths with a median of 25 tokens.
    lengths = np.clip(rng.lognormal(np.log(25), 0.6, 128), 4, 256).astype(int)
    feeds = [
        {
            "input_ids": rng.integers(1000, 20000, (1, length)),
            "attention_mask": np.ones((1, length), "i8"),
            "token_type_ids": np.zeros((1, length), "i8"),
        }
        for length in lengths
    ]
    title = "MiniLM, pooled" if pooled else "MiniLM, whole output as JSON"
    return Workload(title, _model("pooled" if pooled else "minilm", write), feeds, False)


def resnet():
    rng = np.random.default_rng(0)
    feeds = [{"pixel_values": rng.random((1, 3, 224, 224), "f4")} for _ in range(8)]
    return Workload("ResNet-50, binary", _model("resnet", networks.resnet50), feeds, True)


def identity():
    shape = ["batch", "size"]
    model = build(
        [node("Identity", ["x"], ["y"])], [tensor("x", "FP32", shape)], [tensor("y", "FP32", shape)]
    )
    feeds = [{"x": np.random.default_rng(0).random((1, 16_000_000), "f4")}]
    return Workload(
        "64 MB in and out", _model("identity", lambda path: save(model, path)), feeds, True
    )
