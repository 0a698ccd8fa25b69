"""Records of a release that served a folder as tensors, which now has a task."""

import hashlib
import json

import numpy as np
import pytest

from ortserve.app.bulk.job import BulkJob, Shard
from ortserve.app.bulk.merge import merge_shards
from ortserve.app.bulk.run import run
from ortserve.app.bulk.stored import Identity, digest, receipt_path
from tests.bulk.files import read_rows
from tests.graphs import build, constant, node, save, tensor
from tests.serving import serving
from tests.tasks.hub_models import WORDS, masked

TABLE = np.eye(len(WORDS), dtype=np.float32)
KEPT = '{"logits":"kept"}\n'


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def released(tmp_path):
    """A job for a fill-mask model, and the identity that the release stored for it."""
    folder = masked(tmp_path / "m")
    graph = build(
        [node("Gather", ["table", "input_ids"], ["logits"])],
        [tensor("input_ids", "INT64", ["batch", "length"])],
        [tensor("logits", "FP32", ["batch", "length", len(WORDS)])],
        [constant("table", TABLE)],
    )
    content, source = digest(save(graph, folder / "model.onnx")), tmp_path / "in.jsonl"
    source.write_text('{"ids":[1,2]}\n{"ids":[3,4]}\n')
    identity = {
        "input": digest(source),
        "model": sha256(content),
        "options": {"--columns": "ids"},
        "files": sha256(f":graph\0{content}\0"),
        "revision": 0,
    }
    # The task would take that column for text.
    job = {"model": str(folder), "input": source, "columns": ("ids",), "device": "cpu"}
    return job | {"output": tmp_path / "out.jsonl", "workers": 1}, identity


def check(output):
    assert read_rows(output) == [{"logits": "kept"}, {"logits": TABLE[[3, 4]].tolist()}]


@pytest.mark.parametrize("remote", [False, True])
def test_its_progress_resumes(released, tmp_path, remote):
    job, identity = released
    (folder := tmp_path / "out.jsonl.partial").mkdir()
    (folder / "rows").write_text(KEPT)
    state = {"version": 1, "identity": identity, "rows": 1, "errors": 0, "size": len(KEPT)}
    (folder / "state.json").write_text(json.dumps(state))
    if remote:
        with serving(job["model"]) as server:
            url = str(server.http.base_url)
            run(BulkJob(**job | {"model": "m", "url": url, "device": "auto", "workers": None}))
    else:
        run(BulkJob(**job))
    check(job["output"])


def test_its_shard_joins_a_new_one(released):
    job, identity = released
    (shard := Shard(0, 2).path(job["output"])).write_text(KEPT)
    receipt = {"identity": identity, "index": 0, "count": 2, "rows": 1, "errors": 0}
    receipt_path(shard).write_text(json.dumps(receipt | {"version": 1, "sha256": digest(shard)}))
    run(BulkJob(**job, shard=Shard(1, 2)))
    merge_shards([], job["output"], overwrite=False)
    check(job["output"])


@pytest.mark.parametrize(
    ("stored", "feeds_tensors", "difference"),
    [
        ({"model": "graph", "files": "graph"}, True, None),
        ({"model": "graph"}, True, None),
        ({"model": "task", "files": "task"}, True, None),
        ({"model": "graph", "files": "graph"}, False, "another model"),
        ({"model": "graph", "files": "other"}, True, "another model"),
        ({"model": "graph", "files": "graph", "input": "other"}, True, "another input"),
        ({"model": "task", "files": "task"}, False, "a release that answers differently"),
    ],
)
def test_only_a_run_of_tensors_outlives_a_change_of_task(stored, feeds_tensors, difference):
    same, plain = {"input": "", "options": {}}, ("graph", "graph", 0) if feeds_tensors else None
    now = Identity(**same, model="task", files="task", revision=2, as_tensors=plain)
    then = Identity(**same | stored)
    for found in (then.difference(now), now.difference(then)):
        assert found.startswith(difference) if difference else found is None
