"""No two workers, ingresses or parts of a bulk output answer from different files."""

import asyncio
import json
import os
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from ortserve.app.bulk.job import BulkJob, Shard
from ortserve.app.bulk.local import local_backend
from ortserve.app.bulk.merge import merge_shards
from ortserve.app.bulk.stored import receipt_path
from ortserve.app.catalogue.identity import is_stale_for_ingress
from ortserve.app.catalogue.migration import digests
from ortserve.app.catalogue.reading import watched_files
from ortserve.app.errors import UserError
from ortserve.app.inference.call import open_call
from ortserve.app.settings import Settings
from ortserve.app.supervision.lifecycle import loaded_models
from ortserve.app.supervision.local import local_inference
from ortserve.app.supervision.processes.worker import Worker
from ortserve.workers.ipc.cache import cached
from tests.bulk.files import WEIGHTS, InProcess, features, predict, read_array, write_features
from tests.bulk.files import linear as linear_model
from tests.graphs import save
from tests.models.layouts import entries, save_with_external_weights, write
from tests.models.test_text_tasks import modules, text_model
from tests.serving import serving, wait_until
from tests.speech import WHISPER_SETTINGS
from tests.supervision.test_replacement import kill

# Enough rows to be spread over every worker.
ONES = np.ones((100_000, 4), "f4")
WHISPER = WHISPER_SETTINGS | {
    "tokenizer.json": "{}",
    "encoder_model.onnx": "encoder",
    "decoder_model_merged.onnx": "decoder",
}
SAMPLED = {"model.onnx": "graph", "model.yaml": "sample: in.npz", "in.npz": "sample"}
PIPELINE = {
    "pipeline.py": """
import early

async def predict(models, x: int) -> int:
    if x:
        import late
        return late.VALUE
    return early.VALUE
""",
    "early.py": "VALUE = 1",
    "late.py": "VALUE = 1",
}


def scaled(folder, factor):
    return save_with_external_weights(folder / "model.onnx", np.eye(4) * factor).parent


def replace_weights(folder, factor):
    """By a rename, with the old file's size and date."""
    new = scaled(folder.with_name(f".{factor}"), factor) / "weights.bin"
    shutil.copystat(folder / "weights.bin", new)
    new.replace(folder / "weights.bin")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("identity")


@pytest.fixture(scope="module")
def server(root):
    folders = scaled(root / "net", 3), write(root / "code", PIPELINE)
    with serving(*folders, "--workers", 2, "--http-workers", 2) as started:
        yield started


def test_weights_that_keep_their_size_and_date_are_reloaded_on_every_worker(server, root):
    replace_weights(root / "net", 5)
    assert np.unique(server.infer("net", x=ONES)["y"]).tolist() == [3]
    kill(server.children("workers")[0])
    wait_until(lambda: server.log().count("net version 1 is loaded") == 2)
    wait_until(lambda: np.unique(server.infer("net", x=ONES)["y"]).tolist() == [5])


def test_ingresses_run_the_same_code_before_and_after_one_restarts(server, root):
    def answers(x):
        """On many connections, so that both ingresses get some."""
        options = {"json": {"instances": [{"x": x}]}, "headers": {"Connection": "close"}}
        replies = (server.http.post("/v1/models/code:predict", **options) for _ in range(30))
        return {
            reply.json()["predictions"][0] if reply.is_success else reply.status_code
            for reply in replies
        }

    write(root / "code", {"early.py": "VALUE = 2", "late.py": "VALUE = 2"})
    assert answers(0) == answers(1) == {1}
    kill(server.children("app.ingress")[0])
    wait_until(lambda: "the files of code have changed" in server.log())
    wait_until(lambda: answers(0) == answers(1) == {2}, 20)

    write(root / "code", {"early.py": "VALUE ="})
    kill(server.children("app.ingress")[0])
    wait_until(lambda: "code was not loaded" in server.log())
    wait_until(lambda: answers(0) == {503}, 20)
    assert server.infer("net", x=ONES[:1])["y"].shape == (1, 4)


async def test_weights_that_change_between_two_workers_loads_are_loaded_afresh(
    tmp_path, monkeypatch
):
    folder, load, workers = scaled(tmp_path / "net", 3), Worker.load, set()
    factors = [5]

    async def meddling(worker, load_id, entry, traits, *rest):
        workers.add(worker)
        if traits and factors:
            replace_weights(folder, factors.pop())
        await load(worker, load_id, entry, traits, *rest)

    async def answers(inference):
        with open_call(inference) as call:
            return np.unique((await call.infer(inference.find("net"), {"x": ONES}))["y"]).tolist()

    monkeypatch.setattr(Worker, "load", meddling)
    async with local_inference([str(folder)], Settings(device="cpu", workers=2)) as inference:
        assert (inference.find("net").load_id, await answers(inference)) == (2, [5])
        # And while a restarted worker loads them, after they were found unchanged.
        factors.append(7)
        workers.pop().child.kill()
        async with asyncio.timeout(60):
            while inference.find("net").load_id == 2:
                assert await answers(inference) in ([5], [7])
        assert await answers(inference) == [7]


async def test_an_ingress_serves_no_code_that_changed_during_the_load(tmp_path, monkeypatch):
    folder = write(tmp_path / "code", PIPELINE)
    monkeypatch.setattr(
        loaded_models, "served_model", _after(loaded_models.served_model, folder / "early.py")
    )
    with pytest.raises(UserError, match=r"early\.py changed while the model was being loaded"):
        async with local_inference([str(folder)], Settings(device="cpu", workers=1)):
            pass


def _after(function, path):
    def appending(*arguments):
        path.write_text(path.read_text() + "\n")
        return function(*arguments)

    return appending


async def test_a_bulk_run_keeps_its_answers_when_its_weights_are_written_into(tmp_path):
    weights = scaled(tmp_path / "net", 3) / "weights.bin"
    job = BulkJob(
        model=str(weights.parent), input=tmp_path, output=tmp_path, device="cpu", workers=1
    )
    async with local_backend(job) as backend:
        weights.chmod(0o600)
        (answer,) = await backend.tensors([{"x": ONES[:1]}], ("y",))
        assert answer["y"].tolist() == [[3] * 4]
        # Past the tick of the file system's clock.
        await asyncio.sleep(0.02)
        before = weights.stat()
        with weights.open("r+b") as file:
            file.write(np.float32(9).tobytes())
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        (answer,) = await backend.tensors([{"x": ONES[:1]}], ("y",))
        assert answer["y"].tolist() == [[3] * 4]


def test_nothing_is_cached_from_a_model_that_changed_as_it_was_read(tmp_path):
    folder = scaled(tmp_path / "net", 3)

    def build(target):
        replace_weights(folder, 5)
        target.write_text("five")

    with pytest.raises(OSError, match="changed while it was being read"):
        cached(folder / "model.onnx", "test", build=build)
    three = scaled(tmp_path / "again", 3) / "model.onnx"
    assert cached(three, "test", build=lambda to: to.write_text("three")).read_text() == "three"


@pytest.mark.parametrize(
    ("files", "name", "reader"),
    [
        (WHISPER, "decoder_model_merged.onnx", "worker"),
        (WHISPER, "generation_config.json", "scheduler"),
        (WHISPER, "tokenizer.json", "ingress"),
        (SAMPLED, "in.npz", "worker"),
        (PIPELINE, "late.py", "ingress"),
        (PIPELINE, "means.npy", "ingress"),
        (None, "tokenizer.json", "ingress"),
        (None, "pool/config.json", "scheduler"),
    ],
)
def test_each_file_counts_for_the_digest_and_for_its_reader(tmp_path, files, name, reader):
    pooling = [*modules(), {"type": "sentence_transformers.models.Pooling", "path": "pool"}]
    if files is None:
        text_model(tmp_path, {"modules.json": pooling, "pool/config.json": {"pooling_mode": "cls"}})
    (found,) = entries(write(tmp_path, files or {}))
    before = digests(found).whole
    write(tmp_path, {name: {"pooling_mode": "max"}})
    assert digests(found).whole != before
    assert tmp_path / name in watched_files(tmp_path) or name == "means.npy"
    assert bool(loaded_models.changed(found.files.worker)) == (reader == "worker")
    assert is_stale_for_ingress(found) == (reader == "ingress")


def test_a_further_graph_counts_whatever_its_task_calls_it(tmp_path):
    (found,) = entries(write(tmp_path, SAMPLED | {"head.graph": "one"}))
    companions = {"head": str(tmp_path / "head.graph")}
    found = replace(found, load_spec=replace(found.load_spec, companions=companions))
    before = digests(found).whole
    write(tmp_path, {"head.graph": "another"})
    assert digests(found).whole != before


@pytest.mark.parametrize(
    ("files", "digest"),
    [
        (SAMPLED, "f71bc56631219504df04afd575faa5b2e8e8f538efa475616b4c85a9dccf3291"),
        (
            PIPELINE | {"chat_template.jinja": "", "a.onnx": "graph"},
            "85e28691891f8b605f8d6e1572a1f63e94f0765149788fa2b0167b52240417f7",
        ),
    ],
)
def test_the_digest_that_records_of_format_1_hold_is_still_computed(tmp_path, files, digest):
    assert digests(entries(write(tmp_path, files))[-1]).first == digest


def run_shards(tmp_path, *identities):
    model, x = save(linear_model(), tmp_path / "m.onnx"), features(9)
    source, output = write_features(tmp_path / "in.npy", x), tmp_path / "out.jsonl"
    for index, facts in enumerate(identities):
        shard = Shard(index, len(identities))
        predict(InProcess(model, **facts), source, output, shard=shard)
        if not facts:
            path = receipt_path(shard.path(output))
            receipt = json.loads(path.read_text())
            receipt["identity"] = {k: receipt["identity"][k] for k in ("input", "model", "options")}
            path.write_text(json.dumps(receipt))
    return x, output


def test_a_receipt_of_the_first_release_merges_with_later_ones(tmp_path):
    x, output = run_shards(tmp_path, {}, {"files": "a"}, {"files": "a"})
    merge_shards([], output, overwrite=False)
    np.testing.assert_allclose(read_array(output), x @ WEIGHTS, atol=1e-3)


@pytest.mark.parametrize(
    ("last", "words"),
    [({"files": "b"}, "another model"), ({"files": "a", "revision": 1}, "answers differently")],
)
def test_an_old_receipt_does_not_hide_a_difference_between_later_ones(tmp_path, last, words):
    _, output = run_shards(tmp_path, {}, {"files": "a"}, last)
    with pytest.raises(UserError, match=words):
        merge_shards([], output, overwrite=False)
