"""The whole bound path against plain ONNX Runtime: on host memory, and on any GPU."""

import itertools

import numpy as np
import pytest

from ortserve.workers.ipc.tensors import DTYPES
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from ortserve.workers.runner import BatchItem, run
from ortserve.workers.runners.gpu import buffers
from ortserve.workers.runners.gpu.bound import BoundRunner
from ortserve.workers.runners.gpu.unbound import UnboundRunner
from tests.graphs import build, constant, node, save, scale, tensor
from tests.workers.gpu.models import padded_model, rows_model
from tests.workers.gpu.rig import (
    PIECE,
    goes_through_run,
    on_host,
    recur,
    run_overlapped,
    scale_traits,
    sequence,
    some_of,
)


@pytest.mark.usefixtures("small_bytes")
def test_overlapped_batches_of_mixed_lengths_equal_each_request_alone(rig):
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    assert runner.depth == 2 and "a CUDA graph each" in rig.finding.answer
    batches = [
        [
            rig.slots.item(
                sequence(rng, rng.integers(1, 3), rng.integers(1, longest)),
                some_of(rng, ["y", "total"]),
            )
            for _ in range(rng.integers(1, 4))
        ]
        for longest in [3, 20, 33, 41] * 20
    ]
    run_overlapped(runner, batches)
    rig.check(itertools.chain(*batches))
    assert rig.slots.gaps_are_untouched()


@pytest.mark.usefixtures("small_bytes")
def test_spare_rows_hold_valid_values_and_nothing_of_an_earlier_batch(rig):
    runner, rng = rig.bind(rows_model(rig.path, width=300)), np.random.default_rng(0)
    zeros = [BatchItem({"x": np.zeros((40, 300), np.int32)}, ["quotient"])]
    for count in (5, 7, 9, 13, 17, 33):
        if rig.device.kind == "cpu":
            with pytest.raises(Exception, match=r"(?i)division by zero"):
                runner.start(zeros)
        values = rng.integers(1, 99, (count, 1, 300), np.int32)
        items = [rig.slots.item({"x": x}, some_of(rng, ["square", "quotient"])) for x in values]
        run_overlapped(runner, [items])
        rig.check(items)
    assert rig.slots.gaps_are_untouched()


@pytest.mark.usefixtures("small_bytes")
def test_a_third_batch_waits_for_the_buffers_instead_of_overwriting_them(rig):
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    items = [BatchItem(sequence(rng, 2, 9), ["y"]) for _ in range(5)]
    for running in [runner.start([item]) for item in items]:
        running.finish()
    rig.check(items)


def test_what_the_buffers_cannot_take_goes_through_run(rig):
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    strided = sequence(rng, 4, 8)
    for inputs in (
        sequence(rng, 1, 41),
        sequence(rng, 0, 8),
        {name: array[::2] for name, array in strided.items()},
        {"x": strided["x"], "mask": strided["mask"][:1]},
    ):
        item = BatchItem(inputs, ["y"])
        assert goes_through_run(runner, [item])
        rig.check([item])


@on_host
def test_a_request_that_padding_could_change_keeps_its_length(rig, monkeypatch):
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    usual, left_padded = (BatchItem(sequence(rng, 1, 9), ["y"]) for _ in range(2))
    left_padded.inputs["mask"][0, 0] = 0
    recur(runner, lambda: [BatchItem(left_padded.inputs, ["y"])])
    launches = rig.note_launches(monkeypatch)
    run_overlapped(runner, [[usual], [left_padded]])
    assert [binding.get_outputs()[0].shape()[1] for _, binding in launches] == [16, 9]
    rig.check([usual, left_padded])
    batch = [BatchItem(left_padded.inputs, ["y"]), BatchItem(sequence(rng, 1, 12), ["y"])]
    assert goes_through_run(runner, batch)
    rig.check(batch)


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "BOOL", "UINT8", "INT64"])
@pytest.mark.parametrize("shape", [(), (2, 3)])
@on_host
def test_a_model_of_one_fixed_shape_is_one_bucket(rig, datatype, shape):
    values = [[tensor(name, datatype, shape)] for name in "xy"]
    save(build([node("Identity", ["x"], ["y"])], *values), rig.path)
    inputs, outputs = ((TensorSpec(name, datatype, shape),) for name in "xy")
    runner = rig.bind(ModelTraits(inputs=inputs, outputs=outputs, output_shapes={"y": shape}))
    assert "in 1 shape bucket," in rig.finding.answer
    item = BatchItem({"x": np.ones(shape, DTYPES[datatype])}, ["y"])
    run_overlapped(runner, [[item]])
    assert item.outputs["y"].tobytes() == item.inputs["x"].tobytes()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"value_dependent": True}, "values set the sizes"),
        ({"sampled": True}, "needs real inputs"),
        ({"shared_inputs": ("x",)}, "a whole batch shares"),
    ],
)
def test_a_model_that_cannot_be_bound_is_served_by_run_and_says_why(rig, changes, reason):
    save(scale(2), rig.path)
    runner = rig.bind(scale_traits(**changes))
    assert isinstance(runner, UnboundRunner)
    assert rig.finding.answer == "through run()" and reason in rig.finding.reason
    item = BatchItem({"x": np.ones((3, 4), np.float32)}, ["y"])
    runner.start([item])
    rig.check([item])


@on_host
def test_an_output_of_unforeseen_shape_costs_time_but_not_the_answer(rig):
    nodes = [
        node("ReduceMin", ["x"], ["least"], axes=[0], keepdims=0),
        node("Greater", ["least", "limit"], ["keep"]),
        node("Compress", ["x", "keep"], ["y"], axis=1),
    ]
    values = [tensor("x", "FP32", ("batch", 4))], [tensor("y", "FP32", ("batch", None))]
    save(build(nodes, *values, [constant("limit", -100)]), rig.path)
    runner = rig.bind(scale_traits())
    assert isinstance(runner, BoundRunner)
    assert "without CUDA graphs" in rig.finding.answer and "Compress" in rig.finding.reason
    (outputs,) = run(runner, [{"x": np.array([[1, -200, 3, 4]], np.float32)}], ["y"])
    assert outputs["y"].tolist() == [[1, 3, 4]]


@on_host
def test_graphs_that_replay_old_data_are_found_out_before_they_serve(rig, monkeypatch):
    captured, launch = set(), rig.api.launch

    def replay_stale(session, binding, options):
        graph = options.get_run_config_entry("gpu_graph_id")
        if graph == "-1" or graph not in captured:
            launch(session, binding, options)
        captured.add(graph)

    monkeypatch.setattr(rig.api, "launch", replay_stale)
    save(scale(2), rig.path)
    rig.bind(scale_traits())
    assert "without CUDA graphs" in rig.finding.answer
    assert "differs from the CPU" in rig.finding.reason


@on_host
def test_a_graph_id_keeps_one_binding_and_no_batch_waits_for_a_capture(rig, monkeypatch):
    launches = rig.note_launches(monkeypatch)
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    captured = dict(launches)
    assert min(captured) == 1
    run_overlapped(runner, [[BatchItem(sequence(rng, 4, n), ["y"])] for n in (3, 17, 30, 40)])
    assert all(captured[graph] is binding for graph, binding in launches)


def test_graphs_survive_a_batch_larger_than_any_that_they_were_captured_with(rig):
    """A kernel that moved its scratch memory for that batch would leave them a stale address."""
    weights = [constant("w", np.eye(4) + 1), constant("bias", [1, 2, 3, 4])]
    values = ([tensor(name, "FP32", ("batch", 4))] for name in "xy")
    save(build([node("Gemm", ["x", "w", "bias"], ["y"])], *values, weights), rig.path)
    runner, rng = rig.bind(scale_traits()), np.random.default_rng(0)
    assert "a CUDA graph each" in rig.finding.answer
    large, *small = (
        BatchItem({"x": rng.standard_normal((rows, 4), np.float32)}, ["y"])
        for rows in (1 << 18, 8, 3)
    )
    large.outputs = runner.capturer.ordinary_run(runner.session, large.inputs)
    run_overlapped(runner, [[item] for item in small])
    rig.check([large, *small])


@pytest.mark.parametrize("step", ["follow uploads", "follow compute", "wait", "clear"])
@on_host
def test_host_memory_shows_a_step_that_is_left_out(rig, monkeypatch, step):
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    run_overlapped(runner, [[BatchItem(sequence(rng, 1, 16), ["y"])] for _ in range(2)])
    rig.leave_out(step, monkeypatch)
    item = rig.slots.item(sequence(rng, 1, 9), ["total"])
    runner.start([item]).finish()
    with pytest.raises(AssertionError):
        rig.check([item])


@on_host
def test_only_the_pieces_in_use_are_locked_and_a_refusal_is_survived(rig, monkeypatch, caplog):
    monkeypatch.setattr(buffers, "SMALL_BYTES", 0)
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    assert not rig.api.locked
    first = rig.slots.item(sequence(rng, 2, 30), ["y"])
    run_overlapped(runner, [[first]])
    assert rig.api.locked == {rig.arena.address + n * PIECE: PIECE for n in range(2)}

    def refuse(address, size):
        raise RuntimeError("CUDA failure 2: cudaErrorMemoryAllocation")

    monkeypatch.setattr(rig.api, "lock", refuse)
    later = [rig.slots.item(sequence(rng, 2, 30), ["y"]) for _ in range(3)]
    run_overlapped(runner, [later])
    rig.check([first, *later])
    assert caplog.text.count("cannot be page-locked") == 1


@on_host
def test_closing_finishes_what_is_in_flight_and_frees_the_device(rig):
    runner = rig.bind(padded_model(rig.path))
    item = BatchItem(sequence(np.random.default_rng(0), 1, 9), ["y"])
    running = runner.start([item])
    assert rig.api.allocations
    runner.close()
    assert running.done() and not rig.api.allocations
    rig.check([item])
