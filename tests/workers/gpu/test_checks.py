"""With a fault in each tuned path, clients get right answers and the path is named."""

import os
import re

import numpy as np
import pytest

from ortserve.workers import dropped
from ortserve.workers.runner import BatchItem
from ortserve.workers.runners.gpu import forms, late_form, opening, reference
from ortserve.workers.runners.gpu.buckets import NO_GRAPH
from ortserve.workers.runners.gpu.late_form import LateForm
from ortserve.workers.sessions import open_session
from tests import host_gpu
from tests.graphs import build, constant, node, save, scale, tensor
from tests.host_gpu.api import HostApi
from tests.host_gpu.faults import SPOILERS, nan, spoiling
from tests.serving import ortserve, serving, wait_until
from tests.traps import metric
from tests.workers.gpu.models import padded_model
from tests.workers.gpu.rig import on_host, recur, run_overlapped, scale_traits, sequence
from tests.workers.gpu.test_buckets import image, segmenter


@pytest.fixture(autouse=True)
def nothing_dropped_yet():
    dropped.untold.clear()


def dropped_paths(caplog):
    paths = [line.answer for line in dropped.untold.get("m", ())]
    assert all(f"m: dropped {path} for a plainer path: " in caplog.text for path in paths)
    return paths


def rows_of(count):
    values = np.random.default_rng(count).standard_normal((count, 4), np.float32)
    return [BatchItem({"x": values}, ["y"])]


def assert_right(rig, runner, batches):
    for items in batches:
        runner.start(items).finish()
        rig.check(items)


def assert_right_for_sequences(rig, runner):
    rng = np.random.default_rng(0)
    sizes = [(rows, length) for rows in (1, 2, 3, 4, 7) for length in (5, 16, 40)]
    assert_right(rig, runner, [[BatchItem(sequence(rng, *size), ["y", "total"])] for size in sizes])


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize(
    ("when", "paths"),
    [
        (lambda graph, _, rows: graph != NO_GRAPH and rows == 4, ["CUDA graphs"]),
        (lambda graph, _, rows: graph % 2 == 0, ["CUDA graphs"]),
        (lambda graph, _, rows: rows == 4, ["CUDA graphs", "IO binding"]),
    ],
    ids=["one size", "second buffers", "binding too"],
)
@on_host
def test_a_fault_at_warm_up_drops_its_path(rig, monkeypatch, caplog, fault, when, paths):
    monkeypatch.setattr(HostApi, "launch", spoiling(SPOILERS[fault], when))
    assert_right_for_sequences(rig, rig.bind(padded_model(rig.path)))
    assert dropped_paths(caplog) == paths


@pytest.mark.parametrize("step", ["follow uploads", "follow compute", "wait", "clear"])
@on_host
def test_a_step_that_is_left_out_drops_the_binding(rig, monkeypatch, caplog, step):
    """Only a part-filled batch needs its padding cleared."""
    rig.leave_out(step, monkeypatch)
    assert_right_for_sequences(rig, rig.bind(padded_model(rig.path)))
    assert dropped_paths(caplog) == ["CUDA graphs", "IO binding"]


@pytest.mark.parametrize("fault", SPOILERS)
@on_host
def test_one_wrong_row_of_a_large_late_bucket_drops_that_bucket(rig, monkeypatch, caplog, fault):
    save(scale(2), rig.path)
    runner = rig.bind(scale_traits(max_units=1 << 20))
    monkeypatch.setattr(HostApi, "launch", spoiling(SPOILERS[fault], lambda *a: a[2] > 256))
    assert recur(runner, lambda: rows_of(4096)) == []
    run_overlapped(runner, [items := rows_of(4096)])
    rig.check(items)
    assert dropped_paths(caplog) == ["CUDA graphs"] and "4096 x 1" in caplog.text
    assert not runner.is_due() and not runner.successor


@on_host
def test_a_capture_that_spoils_earlier_graphs_drops_them_all(rig, monkeypatch, caplog):
    save(scale(2), rig.path)
    runner = rig.bind(scale_traits(max_units=1 << 20))
    largest = [0]

    def after_a_larger(graph, _, rows):
        largest[0] = max(largest[0], rows)
        return graph != NO_GRAPH and rows < largest[0] > 256

    monkeypatch.setattr(HostApi, "launch", spoiling(nan, after_a_larger))
    recur(runner, lambda: rows_of(700))
    rig.runners.append(runner.successor)
    assert_right(rig, runner.successor, [rows_of(1), rows_of(700)])
    assert dropped_paths(caplog) == ["CUDA graphs"] and "after a later capture" in caplog.text


@on_host
def test_a_replay_that_the_device_refuses_is_answered_and_drops_graphs(rig, monkeypatch, caplog):
    def refuse(graph, *_):
        if graph != NO_GRAPH:
            raise RuntimeError("CUDA failure 910: cudaErrorGraphExecUpdateFailure")

    save(scale(2), rig.path)
    runner = rig.bind(scale_traits())
    monkeypatch.setattr(HostApi, "launch", spoiling(None, refuse))
    assert_right(rig, runner, [rows_of(3)])
    assert runner.is_due() and runner.adapt() == []
    rig.runners.append(runner.successor)
    run_overlapped(runner.successor, [items := rows_of(3)])
    rig.check(items)
    assert dropped_paths(caplog) == ["CUDA graphs"]


def wrong_from(rows, path):
    """It doubles its input as `scale(2)` does, but triples a batch of that many rows."""
    nodes = [
        node("Size", ["x"], ["size"]),
        node("Less", ["size", "limit"], ["small"]),
        node("Where", ["small", "two", "three"], ["factor"]),
        node("Mul", ["x", "factor"], ["y"]),
    ]
    values = ([tensor(name, "FP32", ("batch", 4))] for name in "xy")
    numbers = [constant("limit", 4 * rows, np.int64), constant("two", 2), constant("three", 3)]
    return str(save(build(nodes, *values, numbers), path))


@pytest.mark.parametrize("form", ["fused", "fp16", "channels-last", "tensorrt"])
@pytest.mark.parametrize("rows", [64, 700], ids=["at warm-up", "later"])
@on_host
def test_a_form_that_is_wrong_at_one_size_gives_way_to_the_plain(
    rig, monkeypatch, caplog, form, rows
):
    def open_file(file, load_spec, traits, device, options):
        return open_session(file, load_spec, device)

    wrong = wrong_from(rows, rig.path.with_name("wrong.onnx"))
    monkeypatch.setattr(opening, "file_of", lambda path, _, t: wrong if t.form == form else path)
    monkeypatch.setattr(forms, "open_file", open_file)
    save(scale(2), rig.path)
    runner = rig.bind(scale_traits(max_units=1 << 20, form=form))
    if rows > 256:
        recur(runner, lambda: rows_of(rows))
        rig.runners.append(runner := runner.successor)
    run_overlapped(runner, [items := rows_of(rows)])
    rig.check(items)
    assert dropped_paths(caplog) == [f"the form {form}"]


@on_host
def test_a_wrong_fused_bias_leaves_its_bucket_as_it_was(rig, monkeypatch, caplog):
    save(scale(2), rig.path)
    runner, wrong = rig.bind(scale_traits()), wrong_from(0, rig.path.with_name("wrong.onnx"))
    session = open_session(wrong, rig.load_spec, rig.device)
    runner.late_form = LateForm("m", lambda: session, runner.capturer, rig.card)
    monkeypatch.setattr(late_form, "USES", 1)
    for _ in range(2):
        assert_right(rig, runner, [rows_of(8)])
        wait_until(runner.is_due)
        assert runner.adapt() == []
    run_overlapped(runner, [items := rows_of(8)])
    rig.check(items)
    assert dropped_paths(caplog) == ["fused bias"]


def test_graphs_outlive_the_plans_that_cudnn_made_them_from(rig, caplog):
    """ONNX Runtime keeps the plans of eight shapes."""
    runner, sides = rig.bind(segmenter(rig.path), image_shape=(3, 8, 8)), range(9, 29)
    for side in sides:
        runner.add(runner.shapes.row_shape({"x": (1, 3, side, side)}), 2, budget=1 << 30)
    batches = [[image(2, side, side, seed=side)] for side in (8, *sides)]
    run_overlapped(runner, batches)
    rig.check(item for (item,) in batches)
    assert dropped_paths(caplog) == []


@on_host
def test_the_cpu_runs_three_rows_a_shape_and_none_for_a_steady_request(rig, monkeypatch):
    runs, run = [], reference.run
    monkeypatch.setattr(reference, "run", lambda *a: runs.append(a[1][0]["x"].shape) or run(*a))
    monkeypatch.setattr(reference, "_known", type(reference._known)())
    runner = rig.bind(padded_model(rig.path))
    assert runs == [(1, 3, length, 5) for length in (16, 8, 8, 32, 8, 8, 40, 10, 8)]
    launches = rig.note_launches(monkeypatch)
    for rng in map(np.random.default_rng, range(20)):
        assert_right(rig, runner, [[BatchItem(sequence(rng, 4, 16), ["y"])]])
        assert not runner.is_due()
    assert (len(runs), len(launches)) == (9, 20)


def test_dropped_paths_show_in_the_log_inspect_status_and_metrics(tmp_path):
    folder = save(scale(2), tmp_path / "m/model.onnx").parent
    early = os.environ | host_gpu.environment("NaN from 1")
    shown = ortserve("inspect", folder, "--device", "cpu", env=early | {"COLUMNS": "300"}).stdout
    assert re.search(r"Which path was dropped\? +CUDA graphs +a bucket of 1 x 1, full, ", shown)

    with serving(folder, env=host_gpu.environment("stale row from 257")) as server:

        def is_dropped():
            (item,) = rows_of(3000)
            np.testing.assert_array_equal(
                server.infer("m", **item.inputs)["y"], 2 * item.inputs["x"]
            )
            return server.http.get("/status").json()["models"][0]["dropped_paths"]

        assert wait_until(is_dropped) == is_dropped() == ["CUDA graphs"]
        assert metric(server, "ortserve_dropped_paths", model="m", path="CUDA graphs") >= 1
        assert "m: dropped CUDA graphs for a plainer path: a bucket of " in server.log()
        assert not metric(server, "ortserve_worker_restarts_total")
