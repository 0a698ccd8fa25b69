"""Streams among versions, priorities, reloads and evictions."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from tests.generation import REFERENCES, unpack
from tests.graphs import lookup_table, save
from tests.serving import serving, wait_until
from tests.traps import metric

# Version 1 has no end token, and one row.
LONG = {"model": "writer", "prompt": "a", "max_tokens": 400, "seed": 3}
ENDLESS = LONG | {"max_tokens": 4000}
FIRST = {"X-Model-Version": "1"}
MIB = 1 << 20


def weigh(folder):
    """A model counts as no less than its files. This adds 8 MiB of ONNX's `doc_string`."""
    with (folder / "model.onnx").open("ab") as file:
        file.write(b"\x32\x80\x80\x80\x04" + b" " * 8 * MIB)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    (root / "writer").mkdir()
    endless = unpack("llama", root).rename(root / "writer/1")
    for file in ("config.json", "generation_config.json"):
        changes = {"eos_token_id": [], "max_position_embeddings": 8192}
        (endless / file).write_text(json.dumps(json.loads((endless / file).read_text()) | changes))
    unpack("gpt2", root).rename(root / "writer/2")
    (root / "writer/model.yaml").write_text("traffic: {1: 1, 2: 1}\nmax_rows: 1")
    weigh(endless)
    save(lookup_table(7, 20), root / "rival/model.onnx")
    return root


@pytest.fixture(scope="module")
def server(root):
    """Version 1 and the rival do not fit together."""
    flags = "--model-memory", "26MiB", "--deadline-ms", 120_000, "--allow-model-control"
    with serving(root, *flags) as server:
        yield server
        assert "Traceback" not in server.log()


@contextlib.contextmanager
def stream(server, fields, headers=None):
    options = {"json": fields | {"stream": True}, "headers": headers}
    with server.http.stream("POST", "/v1/completions", **options) as reply:
        assert reply.status_code == 200, reply.read()
        yield reply


def characters_of(reply):
    for line in filter(None, reply.iter_lines()):
        if line != "data: [DONE]":
            yield from json.loads(line.removeprefix("data: "))["choices"][0]["text"]


def text_of(reply):
    return "".join(characters_of(reply))


def written(server, fields, headers=None):
    with stream(server, fields, headers) as reply:
        return reply.headers["x-model-version"], text_of(reply)


def ask_rival(server):
    assert server.infer("rival", x=np.ones((1, 1), np.int64))["y"].item() == 7


@pytest.fixture(scope="module")
def whole(server):
    return written(server, LONG, FIRST)[1]


def test_a_stream_has_its_model_loaded_and_names_the_version_that_wrote_it(server):
    case = next(case for case in REFERENCES["gpt2"] if "prompt" in case)
    fields = {"model": "writer", "prompt": case["prompt"], "max_tokens": 40, "temperature": 0}
    text = case["text"]
    assert written(server, fields, {"X-Model-Version": "2"}) == ("2", text)
    replies = {written(server, fields) for _ in range(4)}
    assert sorted((version, said == text) for version, said in replies) == [
        ("1", False),
        ("2", True),
    ]


def test_an_urgent_stream_takes_the_row_of_one_that_then_goes_on(server, whole):
    before = metric(server, "ortserve_generated_tokens_total")
    with stream(server, ENDLESS, FIRST) as displaced:
        _, start = written(server, LONG | {"max_tokens": 9}, FIRST | {"X-Priority": "1"})
        assert metric(server, "ortserve_generated_tokens_total") - before < ENDLESS["max_tokens"]
        assert start[:2] == whole[:2]
        # The shorter text may end in part of a character.
        assert "".join(islice(characters_of(displaced), len(whole) - 1)) == whole[:-1]


def test_a_stream_goes_on_after_its_model_was_evicted(server, whole):
    ask_rival(server)

    def evictions():
        return metric(server, "ortserve_model_evictions_total", model="writer")

    # The rival waits for the older stream alone, and then takes the room of the newer.
    with ThreadPoolExecutor(1) as pool, stream(server, ENDLESS, FIRST) as older:
        before, rival = evictions(), pool.submit(ask_rival, server)
        wait_until(lambda: metric(server, "ortserve_queue_depth", model="rival"))
        with stream(server, LONG, FIRST | {"X-Priority": "1"}) as newer:
            older.close()
            assert text_of(newer) == whole
        rival.result()
    assert evictions() > before


def test_a_stream_outlasts_a_reload(server, whole):
    with stream(server, LONG, FIRST) as reply:
        assert server.http.post("/v2/repository/models/writer/load").status_code == 200
        assert text_of(reply) == whole


def test_an_evicted_model_whose_files_have_changed_is_read_again(server, root, whole):
    ask_rival(server)
    os.utime(root / "writer/1/model.onnx", (1e9, 1e9))
    assert written(server, LONG, FIRST) == ("1", whole)
