"""/v1/embeddings: one text alone, and texts a second with 1 and with 32 to a request."""

import base64
import contextlib
import json
import statistics

import httpx
import numpy as np
import uvloop
from tokenizers import Tokenizer

from benchmarks.gpu.crowd import Crowd
from benchmarks.gpu.served import TOLERANCE
from benchmarks.workloads import open_session
from ortserve.app.bench.generator import LoadPattern, http_request
from tests.serving import serving

SENTENCE = "the ferry left the harbour an hour late and nobody on board seemed to mind the delay"
COLUMNS = "Texts a second", "One alone, ms", "1 to a request", "32 to a request"
CONNECTIONS = {1: 512, 32: 128}


def compare(models, device, effort):
    rng, words = np.random.default_rng(0), SENTENCE.split()
    texts = [" ".join(rng.choice(words, rng.integers(8, 28))) for _ in range(256)]
    lines = [COLUMNS, ("---", *["--:"] * (len(COLUMNS) - 1))]
    with contextlib.closing(Crowd()) as crowd:
        for title, path in models.embedders.items():
            for precision in effort.precisions:
                flags = "--device", device.kind, "--precision", precision
                with serving(f"m={path.parent}", *flags, env={"ORTSERVE_WORKERS": ""}) as server:
                    url = f"{server.url}/v1/embeddings"
                    cells = _measure(url, texts, crowd, effort, device.kind == "cpu")
                    _check(url, path, texts[:32], TOLERANCE[precision])
                lines.append((f"{title}, {precision}", *cells))
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def _body(texts):
    return {"model": "m", "input": texts, "encoding_format": "base64"}


def _measure(url, texts, crowd, effort, small):
    rates = []
    for count, connections in CONNECTIONS.items():
        bodies = (_body(texts[start : start + count]) for start in range(0, len(texts), count))
        headers = {"Content-Type": "application/json"}
        requests = [http_request(url, json.dumps(body).encode(), headers) for body in bodies]
        if count == 1:
            alone = uvloop.run(LoadPattern(url, requests).closed_loop(1, effort.seconds)).latency(
                50
            )
        # The first round earns the buckets.
        rounds = [
            crowd.start(url, requests, 2 if small else connections, effort.seconds)()
            for _ in range(1 + effort.rounds)
        ]
        rates.append(f"{count * statistics.median(rounds[1:]):,.0f}")
    return f"{alone * 1e3:.2f}", *rates


def _check(url, path, texts, tolerance):
    session = open_session(path)
    tokenizer = Tokenizer.from_file(str(path.parent / "tokenizer.json"))
    reply = httpx.post(url, json=_body(texts), trust_env=False, timeout=60).raise_for_status()
    for text, entry in zip(texts, reply.json()["data"], strict=True):
        encoding = tokenizer.encode(text)
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]], np.int64)
        feed = {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": 0 * ids}
        mean = session.run(None, feed)[0][0].mean(0)
        vector = np.frombuffer(base64.b64decode(entry["embedding"]), np.float32)
        if not np.linalg.norm(vector - mean / np.linalg.norm(mean)) <= tolerance:
            raise SystemExit(f"{path.parent.name} gave a wrong vector for {text!r}")
