import numpy as np
import pytest

from ortserve.workers.ipc.load_spec import Declared
from ortserve.workers.runner import BatchItem
from tests.workers.models import DEPENDENT, floats, loaded, x_to_y

TWO_WAYS = "(float[n,2] a, float[n,2] b) => (float[n,2] s, float[n,2] d) "
TWO_WAYS += "{ s = Add(a, b) d = Sub(a, b) }"
# `width` shows how long the row was when it ran.
SHOWS_WIDTH = (
    "(float[n,t] x, int64[n,t] mask) => (float[n,t] y, float[n,1] width) <int64[1] one = {1}> "
    "{ y = Neg(x) e = Equal(mask, mask) f = Cast<to=1>(e) width = ReduceSum(f, one) }"
)


def test_each_item_gets_its_own_rows_of_the_outputs_that_it_wants(tmp_path):
    model = loaded(tmp_path, TWO_WAYS)
    a, b = floats(3, 2), floats(3, 2, seed=1)
    items = [BatchItem({"a": a[:1], "b": b[:1]}, ["s"]), BatchItem({"b": b[1:], "a": a[1:]}, ["d"])]
    model.runner.start(items)
    assert [list(item.outputs) for item in items] == [["s"], ["d"]]
    np.testing.assert_array_equal(items[0].outputs["s"], (a + b)[:1])
    np.testing.assert_array_equal(items[1].outputs["d"], (a - b)[1:])


def test_inputs_whose_rows_would_slip_are_not_merged(tmp_path):
    one, two = floats(1, 2), floats(2, 2)
    with pytest.raises(ValueError, match="differ in their rows"):
        loaded(tmp_path, TWO_WAYS).run({"a": one, "b": two}, {"a": two, "b": one})


def test_an_output_without_the_rows_of_the_batch_is_never_split(tmp_path):
    text = x_to_y("y = ReduceSum(x)", output="float[1,1]")
    model = loaded(tmp_path, text, declared=Declared(independent_rows=True))
    with pytest.raises(ValueError, match=r"'y' has shape \(1, 1\) for 2 rows"):
        model.run({"x": floats(1, 4)}, {"x": floats(1, 4)})


def test_items_run_as_one_batch(tmp_path):
    model = loaded(tmp_path, DEPENDENT["batch_size"][0], declared=Declared(independent_rows=True))
    answers = model.run(*[{"x": np.full((1, 4), 6, np.float32)}] * 3)
    assert [answer["y"][0, 0] for answer in answers] == [2, 2, 2]


def test_rows_are_padded_and_trimmed_unless_they_start_masked(tmp_path):
    model = loaded(tmp_path, SHOWS_WIDTH, declared=Declared(harmless_padding=True))
    masks = [[1, 1], [1, 1, 1, 1, 0], [0, 1, 1], [0]]
    feeds = [{"x": floats(1, len(mask)), "mask": np.array([mask])} for mask in masks]
    answers = model.run(*feeds)
    assert [answer["width"].item() for answer in answers] == [5, 5, 3, 1]
    for feed, answer in zip(feeds, answers, strict=True):
        np.testing.assert_array_equal(answer["y"], -feed["x"], strict=True)
    with pytest.raises(ValueError, match="differ in length"):
        model.run(feeds[1], feeds[0] | {"x": floats(1, 1)})
