"""Order, bad rows, resuming and shards, with the model in this process."""

import json
import resource
import shutil

import numpy as np
import pytest

from ortserve.app.bulk import progress
from ortserve.app.bulk.job import Shard
from ortserve.app.bulk.merge import merge_shards
from ortserve.app.errors import UserError
from tests.bulk.files import (
    WEIGHTS,
    InProcess,
    features,
    linear,
    predict,
    read_array,
    read_rows,
    write_features,
)
from tests.graphs import build, constant, node, save, tensor

INPUTS = [".npy", ".npz", ".jsonl", ".csv", ".csv.gz", ".parquet", ".parts"]
OUTPUTS = [".jsonl", ".csv", ".parquet", ".npy"]


def check(output, x):
    np.testing.assert_allclose(read_array(output).reshape(-1, 2), x @ WEIGHTS, atol=1e-3)


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Stopping(InProcess):
    """Ends the run once it has been asked for `rows` rows."""

    def __init__(self, path, rows):
        super().__init__(path)
        self.rows = rows

    async def tensors(self, feeds, wanted):
        if sum(len(feed["x"]) for feed in self.feeds) >= self.rows:
            raise UserError("stopped")
        return await super().tensors(feeds, wanted)


def stop_midway(model, source, output, **options):
    with pytest.raises(UserError, match=r"stopped.* are kept"):
        predict(Stopping(model, 10), source, output, **options)
    assert not output.exists()
    return json.loads((output.parent / f"{output.name}.partial/state.json").read_text())["rows"]


@pytest.fixture
def lookup(tmp_path):
    """y = 10 * ids, and an id past 9 is an error."""
    graph = build(
        [node("Gather", ["table", "ids"], ["y"])],
        [tensor("ids", "INT64", ["batch", "length"])],
        [tensor("y", "FP32", ["batch", "length"])],
        [constant("table", np.arange(10) * 10)],
    )
    return save(graph, tmp_path / "lookup.onnx")


@pytest.mark.parametrize("rows", [0, 1, 3001])
@pytest.mark.parametrize("written", OUTPUTS)
@pytest.mark.parametrize("read", INPUTS)
def test_row_i_answers_row_i_in_every_format(model, tmp_path, read, written, rows):
    x, output = features(rows), tmp_path / f"out{written}"
    predict(model, write_features(tmp_path / f"in{read}", x), output)
    check(output, x)
    assert {path.name for path in tmp_path.iterdir()} == {f"in{read}", output.name}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_rows_of_like_length_run_together_and_return_to_their_places(lookup, tmp_path, suffix):
    rows = [[n % 10] * (1 + n * 7 % 3) for n in range(500)]
    backend = InProcess(lookup)
    predict(backend, lines(tmp_path / "in.jsonl", rows), tmp_path / f"out{suffix}")
    assert read_rows(tmp_path / f"out{suffix}") == [{"y": [10 * n for n in row]} for row in rows]
    assert len(backend.feeds) < 60


def test_rows_that_affect_each_other_run_alone(tmp_path):
    graph = build(
        [node("ReduceSum", ["x"], ["total"], keepdims=0)],
        [tensor("x", "FP32", ["batch", 4])],
        [tensor("total", "FP32", [])],
    )
    x, backend = features(30), InProcess(save(graph, tmp_path / "m.onnx"), stacks=False)
    predict(backend, write_features(tmp_path / "in.npy", x), tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), x.sum(1), atol=1e-5)


def test_columns_go_by_name_and_shared_inputs_split_batches(tmp_path):
    graph = build(
        [node("Mul", ["a", "gain"], ["y"]), node("Identity", ["word"], ["same"])],
        [tensor("a", "FP32", ["n"]), tensor("gain", "FP32", []), tensor("word", "BYTES", ["n", 1])],
        [tensor("y", "FP32", ["n"]), tensor("same", "BYTES", ["n", 1])],
    )
    backend = InProcess(save(graph, tmp_path / "m.onnx"), shared_inputs=("gain",))
    source = tmp_path / "in.csv"
    source.write_text("Word,GAIN,a\n" + "".join(f"é{n},{n % 3},{n}\n" for n in range(60)))
    for name in ("out.jsonl", "out.parquet"):
        predict(backend, source, tmp_path / name)
        assert read_rows(tmp_path / name) == [
            {"y": n % 3 * n, "same": [f"é{n}"]} for n in range(60)
        ]
    with pytest.raises(UserError, match="Choose one with --outputs"):
        predict(backend, source, tmp_path / "out.npy")
    predict(backend, source, tmp_path / "out.npy", outputs=("y",))
    assert np.load(tmp_path / "out.npy").tolist() == [n % 3 * n for n in range(60)]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_bad_row_stops_the_run_and_can_then_be_recorded(lookup, tmp_path, suffix):
    bad = {137: [99], 138: "x", 400: [77]}
    rows = [{"id": n, "ids": bad.get(n, [n % 10])} for n in range(500)]
    source, output = lines(tmp_path / "in.jsonl", rows), tmp_path / f"out{suffix}"
    with pytest.raises(UserError, match=r"(?s)row 137 \(line 138\): .*99.*Finished rows \(137\)"):
        predict(lookup, source, output, keep=("id",))
    assert not output.exists()
    said = predict(lookup, source, output, keep=("id",), record_errors=True)
    assert "137 were done before; errors recorded: 3" in said
    written = read_rows(output)
    assert [row["id"] for row in written] == list(range(500))
    assert [row.get("y") for row in written] == [
        None if n in bad else [n % 10 * 10] for n in range(500)
    ]
    assert [row["id"] for row in written if row.get("error")] == list(bad)


@pytest.mark.parametrize("written", OUTPUTS)
@pytest.mark.parametrize("read", INPUTS)
def test_a_rerun_does_only_the_rest_and_ignores_a_torn_write(model, tmp_path, read, written):
    x, output = features(3001), tmp_path / f"out{written}"
    source = write_features(tmp_path / f"in{read}", x)
    done = stop_midway(model, source, output)
    with (tmp_path / f"{output.name}.partial/rows").open("ab") as rows:
        rows.write(b"torn" * 100_000)
    backend = InProcess(model)
    predict(backend, source, output)
    assert sum(len(feed["x"]) for feed in backend.feeds) == 3001 - done
    check(output, x)


@pytest.mark.parametrize("change", ["another input", "another model", r"other options \(--columns"])
def test_progress_is_never_mixed_with_a_changed_run(model, tmp_path, change):
    x, output, options = features(3001), tmp_path / "out.npy", {}
    source = write_features(tmp_path / "in.csv", x)
    stop_midway(model, source, output)
    if "input" in change:
        write_features(source, -x)
    elif "model" in change:
        model = save(linear(-WEIGHTS), tmp_path / "linear.onnx")
    else:
        options = {"columns": tuple("dcba")}
    with pytest.raises(UserError, match=f"{change}.*--overwrite"):
        predict(model, source, output, **options)
    predict(model, source, output, overwrite=True, **options)
    check(output, x[:, ::-1] if options else -x)


@pytest.mark.parametrize("suffix", OUTPUTS)
def test_a_full_disk_loses_no_finished_work(model, tmp_path, suffix):
    x, output = features(3001), tmp_path / f"out{suffix}"
    source = write_features(tmp_path / "in.npy", x)

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        with pytest.raises(UserError, match=r"File too large\. Make room.* are kept"):
            predict(model, source, output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not output.exists()
    assert "were done before" in predict(model, source, output)
    check(output, x)


def test_an_input_that_changes_during_the_run_stops_it(model, tmp_path):
    source = write_features(tmp_path / "in.npy", features(3001))

    class Meddling(InProcess):
        async def tensors(self, feeds, wanted):
            write_features(source, features(3002))
            return await super().tensors(feeds, wanted)

    with pytest.raises(UserError, match="changed while it was being read"):
        predict(Meddling(model), source, tmp_path / "out.npy")


def test_progress_of_format_1_resumes_and_a_later_format_is_refused(model, tmp_path):
    x, output = features(3), tmp_path / "out.jsonl"
    source = write_features(tmp_path / "in.npy", x)
    folder = tmp_path / "out.jsonl.partial"
    folder.mkdir()
    (folder / "rows").write_text('{"y":"kept"}\n')
    digests = {"input": progress.stored.digest(source), "model": progress.stored.digest(model)}
    state = {"identity": {**digests, "options": {}}, "rows": 1, "errors": 0, "size": 13}
    (folder / "state.json").write_text(json.dumps({"version": 2, **state}))
    with pytest.raises(UserError, match="later release"):
        predict(model, source, output)
    (folder / "state.json").write_text(json.dumps({"version": 1, **state}))
    predict(model, source, output)
    first, *rest = (row["y"] for row in read_rows(output))
    assert first == "kept"
    np.testing.assert_allclose(rest, x[1:] @ WEIGHTS, atol=1e-3)


@pytest.mark.parametrize("shard", [None, Shard(0, 1)])
@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("suffix", OUTPUTS)
def test_a_kill_around_the_final_rename_loses_nothing(
    model, tmp_path, monkeypatch, suffix, renamed, shard
):
    x, output = features(20), tmp_path / f"out{suffix}"
    source = write_features(tmp_path / "in.npy", x)

    def dying(whole, target):
        if renamed:
            whole.replace(target)
        raise UserError("killed")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="killed"):
        patch.setattr(progress, "publish", dying)
        predict(model, source, output, shard=shard)
    backend = InProcess(model)
    predict(backend, source, output, shard=shard)
    assert not backend.feeds
    check(shard.path(output) if shard else output, x)
    assert not list(tmp_path.glob("*.partial"))


def test_a_finished_output_is_replaced_only_on_request(model, tmp_path):
    source, output = write_features(tmp_path / "in.npy", features(5)), tmp_path / "out.jsonl"
    output.write_text("precious")
    with pytest.raises(UserError, match="--overwrite"):
        predict(model, source, output)
    with pytest.raises(UserError, match="is the input"):
        predict(model, source, source, overwrite=True)
    assert output.read_text() == "precious"
    predict(model, source, output, overwrite=True)
    check(output, features(5))


def test_a_second_run_on_one_output_is_refused(model, tmp_path):
    source, output = write_features(tmp_path / "in.npy", features(5)), tmp_path / "out.jsonl"
    with progress.claim(output) as folder:
        with pytest.raises(UserError, match="another run is writing"):
            predict(model, source, output, overwrite=True)
        assert (folder / "lock").exists()


@pytest.mark.parametrize("rows", [0, 1, 3001])
@pytest.mark.parametrize(("read", "written"), list(zip(INPUTS, OUTPUTS * 2, strict=False)))
def test_seven_shards_merge_into_the_whole(model, tmp_path, read, written, rows):
    x, output = features(rows), tmp_path / f"out{written}"
    source = write_features(tmp_path / f"in{read}", x)
    for index in (3, 0, 6, 1, 5, 2, 4):
        predict(model, source, output, shard=Shard(index, 7))
    assert f"{rows:,} rows from 7 shards" in merge_shards([], output, overwrite=False)
    check(output, x)


class TestMerge:
    @pytest.fixture
    def shards(self, model, tmp_path):
        self.source = write_features(tmp_path / "in.npy", features(30))
        self.output = tmp_path / "out.jsonl"
        for index in range(3):
            predict(model, self.source, self.output, shard=Shard(index, 3))
        return [Shard(index, 3).path(self.output) for index in range(3)]

    def refused(self, cause, shards=()):
        with pytest.raises(UserError, match=cause):
            merge_shards(shards, self.output, overwrite=False)
        assert not self.output.exists()

    def test_shards_may_be_moved_and_named_in_any_order(self, shards, tmp_path):
        for shard, name in zip(shards, "cab", strict=True):
            shutil.move(shard, tmp_path / f"{name}.jsonl")
            shutil.move(f"{shard}.receipt", tmp_path / f"{name}.jsonl.receipt")
        merge_shards(sorted(tmp_path.glob("?.jsonl*")), self.output, overwrite=False)
        check(self.output, features(30))

    def test_a_finished_shard_is_not_run_again(self, model, shards):
        backend = InProcess(model)
        assert "already finished" in predict(backend, self.source, self.output, shard=Shard(1, 3))
        assert not backend.feeds
        write_features(self.source, features(31))
        with pytest.raises(UserError, match="another input"):
            predict(model, self.source, self.output, shard=Shard(1, 3))

    def test_a_missing_or_repeated_shard_is_refused(self, shards):
        self.refused("both shard 0", [*shards, shards[0]])
        shards[1].unlink()
        self.refused("missing or unfinished shards .*1/3")

    def test_a_foreign_shard_is_refused(self, model, shards):
        predict(model, self.source, self.output, shard=Shard(0, 2))
        self.refused("one of 2")
        write_features(self.source, -features(30))
        predict(model, self.source, self.output, shard=Shard(1, 3), overwrite=True)
        self.refused("another input", shards)

    def test_an_edited_shard_is_refused(self, shards):
        shards[2].write_bytes(shards[2].read_bytes()[:-5])
        self.refused("has changed")
