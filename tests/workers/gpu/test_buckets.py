"""Which buckets a model has: at first, and once traffic has shown its shapes."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from ortserve.workers.expected import expected_shapes
from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import Declared, LoadSpec
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from ortserve.workers.runner import BatchItem
from ortserve.workers.runners.gpu import bound, card, warm_up
from ortserve.workers.runners.gpu.shapes import step_up
from tests.graphs import build, constant, node, save, scale, tensor
from tests.workers.gpu.models import padded_model, rows_model
from tests.workers.gpu.rig import (
    goes_through_run,
    on_host,
    recur,
    run_overlapped,
    scale_traits,
    sequence,
    some_of,
)


def segmenter(path):
    """Any height and width in, and half of each out, which no rule of the traits tells."""
    shapes = ("n", 3, "h", "w"), ("n", 2, None, None)
    weights = constant("k", np.random.default_rng(0).standard_normal((2, 3, 3, 3)))
    values = [[tensor(name, "FP32", shape)] for name, shape in zip("xy", shapes, strict=True)]
    save(build([node("Conv", ["x", "k"], ["y"], strides=[2, 2])], *values, [weights]), path)
    inputs, outputs = ((TensorSpec(n, "FP32", s),) for n, s in zip("xy", shapes, strict=True))
    return ModelTraits(
        inputs=inputs,
        outputs=outputs,
        independent_rows=True,
        example_shapes={"x": (1, 3, 8, 8)},
        max_units=8 * 32 * 32,
    )


def image(rows, height, width, seed=0):
    values = np.random.default_rng(seed).standard_normal((rows, 3, height, width), np.float32)
    return BatchItem({"x": values}, ["y"])


def test_steps_add_a_half_or_a_third():
    assert sorted({step_up(n) for n in range(1, 50)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert all(n <= step_up(n) <= step_up(n, coarse=True) < 2 * n for n in range(1, 500))


@pytest.mark.parametrize(
    ("settings", "sides"),
    [
        ({}, [(224, 224)]),
        ({"image_shape": (3, 20, 30)}, [(20, 30)]),
        ({"image_shape": (1, 20, 30)}, [(224, 224)]),
        ({"declared": Declared(shapes={"x": ((3, 9, 9), (3, 16, 12))})}, [(9, 9), (16, 12)]),
    ],
)
def test_stated_shapes_have_buckets_before_any_request(rig, settings, sides):
    runner = rig.bind(segmenter(rig.path), **settings)
    assert {length for _, length in runner.buckets} == {h * w for h, w in sides}
    items = [image(3, *side) for side in sides]
    run_overlapped(runner, [[item] for item in items])
    rig.check(items)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"pixels": ((3, 9, 9),)}, r"names 'pixels', and the inputs are \['x'\]"),
        ({"x": ((1, 3, 9, 9),)}, r"without the first dimension, are \[3, -1, -1\]"),
        ({"x": ((4, 9, 9),)}, r"a row of \[4, 9, 9\]"),
    ],
)
def test_a_shape_that_the_model_cannot_have_is_named(tmp_path, shapes, words):
    load_spec = LoadSpec(name="m", path="", declared=Declared(shapes=shapes))
    with pytest.raises(LoadError, match=words):
        expected_shapes(segmenter(tmp_path / "m.onnx"), load_spec)


def test_a_shape_that_recurs_earns_a_bucket_and_one_that_does_not_costs_nothing(rig):
    runner = rig.bind(segmenter(rig.path), image_shape=(3, 16, 16))
    for side in range(17, 40):
        item = image(1, side, 5)
        assert goes_through_run(runner, [item]) and not runner.is_due()
        rig.check([item])
    (timing,) = recur(runner, lambda: [image(2, 11, 7), image(1, 11, 7)])
    assert (timing.rows, timing.length) == (4, 77) and timing.seconds > 0
    batches = [[image(1, 11, 7, seed) for seed in range(rows)] for rows in (3, 1, 9)]
    run_overlapped(runner, batches)
    rig.check(itertools.chain(*batches))


def test_a_model_that_is_not_merged_gets_buckets_for_whole_shapes(rig):
    save(scale(2), rig.path)
    runner = rig.bind(scale_traits(independent_rows=False))
    make = lambda rows: [BatchItem({"x": np.full((rows, 4), rows, np.float32)}, ["y"])]  # noqa: E731
    recur(runner, lambda: make(5))
    run_overlapped(runner, [items := make(5)])
    rig.check(items)
    assert goes_through_run(runner, make(4))


@pytest.mark.usefixtures("small_bytes")
def test_a_batch_beyond_the_largest_bucket_runs_in_several(rig):
    runner, rng = rig.bind(padded_model(rig.path)), np.random.default_rng(0)
    batches = [
        [
            rig.slots.item(sequence(rng, rng.integers(1, 20), n), some_of(rng, ["y", "total"]))
            for n in rng.integers(1, 41, 3)
        ]
        for _ in range(6)
    ]
    run_overlapped(runner, batches)
    rig.check(itertools.chain(*batches))
    assert rig.slots.gaps_are_untouched()


def test_large_batches_earn_a_bucket_of_their_own(rig, monkeypatch):
    runner = rig.bind(replace(rows_model(rig.path), max_units=1 << 20))
    make = lambda: [BatchItem({"x": np.arange(1, 2801, dtype="i4").reshape(-1, 4)}, ["square"])]  # noqa: E731
    assert max(runner.buckets) == (256, 1)
    assert [timing.rows for timing in recur(runner, make)] == [768]
    launches = rig.note_launches(monkeypatch)
    run_overlapped(runner, [items := make()])
    assert len(launches) == 1
    rig.check(items)


@pytest.mark.usefixtures("small_bytes")
@on_host
def test_a_small_device_gets_smaller_buckets_and_no_error(rig):
    traits = replace(rows_model(rig.path, width=3000), max_units=1 << 20)
    rig.api.capacity = 1 << 20
    runner, rng = rig.bind(traits), np.random.default_rng(0)
    assert "a CUDA graph each" in rig.finding.answer
    for _ in range(20):
        items = [BatchItem({"x": rng.integers(1, 99, (100, 3000), np.int32)}, ["quotient"])]
        run_overlapped(runner, [items])
        rig.check(items)
        if runner.is_due():
            runner.adapt()
    assert max(runner.buckets)[0] < 16 and not runner.is_due()


def test_with_no_time_at_load_only_what_is_stated_is_prepared(rig, monkeypatch):
    monkeypatch.setattr(warm_up, "SECONDS", 0)
    declared = Declared(shapes={"x": ((3, 9, 9), (3, 16, 12))})
    assert rig.bind(segmenter(rig.path), declared=declared).buckets == [(1, 81), (1, 192)]
    assert rig.bind(padded_model(rig.path)).buckets == [(1, 16)]


@on_host
def test_ever_new_shapes_take_a_bounded_share_of_the_time(rig, monkeypatch):
    runner, now = rig.bind(segmenter(rig.path), image_shape=(3, 8, 8)), [1e3]
    capture = runner.capturer.capture

    def slow_capture(*arguments):
        now[0] += 1
        return capture(*arguments)

    for module in (bound, card):
        monkeypatch.setattr(module, "monotonic", lambda: now[0])
    monkeypatch.setattr(runner.capturer, "capture", slow_capture)
    made = 0
    for side in np.repeat(range(9, 209), bound.RECURRENCES):
        runner.start([image(1, side, 4)]).finish()
        now[0] += 0.1
        runner.capturer.reference.rows(runner.shapes.row_shape({"x": (1, 3, side, 4)}))
        made += len(runner.adapt()) if runner.is_due() else 0
    # A fifth of the time, and five seconds at once.
    assert 15 <= made <= (now[0] - 1e3) / 5 + 6


@on_host
def test_a_shape_whose_graph_is_wrong_gets_no_bucket_and_is_not_tried_again(rig, monkeypatch):
    runner = rig.bind(segmenter(rig.path), image_shape=(3, 8, 8))
    monkeypatch.setattr(rig.api, "launch", lambda *_: None)
    assert recur(runner, lambda: [image(1, 5, 5)]) == []
    for _ in range(2 * bound.RECURRENCES):
        item = image(1, 5, 5)
        assert goes_through_run(runner, [item]) and not runner.is_due()
        rig.check([item])


def test_without_binding_few_row_counts_reach_cudnn_and_each_is_cold_once(rig):
    runner = rig.bind(replace(segmenter(rig.path), max_units=1 << 20), binding=False)
    assert (rig.finding.answer, rig.finding.reason) == ("through run()", "model.yaml says so")
    batches = [[image(1, 6, 6, seed) for seed in range(rows)] for rows in range(1, 34)]
    cold = [len(items) for items in batches if runner.start(items).cold]
    assert cold == [1, 2, 3, 5, 9, 17, 33]
    rig.check(itertools.chain(*batches))
