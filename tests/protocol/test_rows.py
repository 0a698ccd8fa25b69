import math
import tracemalloc

import pytest

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.protocol.rows import predict
from tests.protocol.echo import Echo, port


def shapes_fed(model, name="x"):
    return [feed[name].shape for feed in model.feeds]


def test_rows_of_one_shape_are_one_feed_whether_bare_or_named():
    model = Echo()
    for instances in ([[1, 2], [3, 4]], [{"x": [1, 2]}, {"x": [3, 4]}]):
        assert model.rows(instances) == [[1, 2], [3, 4]]
        assert shapes_fed(model) == [(2, 2)]


def test_no_instances_need_no_run():
    model = Echo()
    assert (model.rows([]), model.feeds) == ([], [])


def test_ragged_rows_are_grouped_by_shape_and_answered_in_order():
    model = Echo()
    rows = [[1], [2, 3], [], [4], [5, math.inf]]
    assert model.rows(rows) == rows
    assert shapes_fed(model) == [(2, 1), (2, 2), (1, 0)]


def test_rows_whose_total_hides_their_raggedness_are_not_reshaped():
    rows = [[1, 2], [3], [4, 5, 6]]
    assert Echo().rows(rows) == rows


def test_several_tensors_make_objects():
    model = Echo(port("n", "INT64", (-1,)), port("100%", "BYTES", (-1,)), port("b", "BOOL"))
    rows = [{"n": 2**63 - 1, "100%": 'a,"]', "b": [True]}, {"b": [False], "n": -1, "100%": "茶"}]
    assert model.rows(rows) == rows
    assert shapes_fed(model, "n") == [(2,)]


def test_a_bare_value_stands_for_a_column_of_one():
    model = Echo(port(shape=(-1, 1)))
    assert model.rows([1, 2]) == model.rows([[1], 2]) == [[1], [2]]


def test_a_sequence_without_its_outer_brackets_is_not_taken_for_rows():
    with pytest.raises(Invalid, match="'x' expects a list in each row, got a bare value"):
        Echo(port(datatype="INT64")).rows([101, 2023, 102])
    assert Echo(port(datatype="BYTES")).rows(["a", "b"]) == [["a"], ["b"]]


@pytest.mark.parametrize("wrap", [list, lambda row: {"x": row}], ids=["bare", "named"])
@pytest.mark.parametrize("width", [1, 20_000])
def test_a_wrong_value_is_given_with_the_number_of_its_instance(wrap, width):
    rows = [[1] * width, [2] * width, [None] * width]
    with pytest.raises(Invalid, match=r"instance 2: input 'x' expects numbers .* got null"):
        Echo().rows(list(map(wrap, rows)))


def test_a_body_for_the_tensor_route_is_pointed_there():
    with pytest.raises(Invalid, match=r"field `instances`; .*/v2/models/echo/infer takes"):
        Echo().reply(predict, {"inputs": []})


def test_rows_share_a_feed_only_where_their_shared_inputs_are_equal():
    model = Echo(port(), port("k", "INT64", ()), shared=("k",))
    rows = [{"x": [1], "k": 5}, {"x": [2], "k": 6}, {"x": [3], "k": 5}]
    assert model.rows(rows) == [[1], [2], [3]]
    assert [(f["x"].tolist(), f["k"].tolist()) for f in model.feeds] == [
        ([[1], [3]], 5),
        ([[2]], 6),
    ]


def test_an_optional_input_may_be_left_out_or_null():
    model = Echo(port(), port("o", optional=True))
    assert model.rows([{"x": [1]}, {"x": [2], "o": [9]}, {"x": [3], "o": None}]) == [[1], [2], [3]]
    assert [sorted(feed) for feed in model.feeds] == [["x"], ["o", "x"]]
    assert model.rows([[4]]) == model.rows([{"x": [4], "o": None}]) == [[4]]
    assert model.rows([{"x": [1], "o": [9]}, {"x": [2], "o": None}]) == [[1], [2]]


def test_a_model_with_no_batch_axis_runs_once_for_each_instance():
    model = Echo(port(shape=(2, -1)), batched=False)
    rows = [[[1], [2]], [[3], [4]]]
    assert model.rows(rows) == rows
    assert shapes_fed(model) == [(2, 1), (2, 1)]
    assert Echo(port(shape=()), batched=False).rows([1, 2]) == [1, 2]


def test_a_batch_fixed_at_one_may_be_left_out_and_then_stays_out():
    model = Echo(port(shape=(1, 2)), batched=False)
    assert model.rows([[1, 2], [[3, 4]]]) == [[1, 2], [[3, 4]]]
    assert shapes_fed(model) == [(1, 2), (1, 2)]


def test_more_rows_than_max_batch_size_are_run_in_parts():
    model = Echo(port(shape=(-1, 1), graph_shape=(-1,)), max_rows=2)
    assert model.rows([[1], [2], [3]]) == [[1], [2], [3]]
    assert shapes_fed(model) == [(2,), (1,)]


def test_a_map_output_is_an_object_for_each_row():
    model = Echo(outputs=[port(shape=(-1, 2), classes=("50%", 7))])
    assert model.rows([[0.25, 0.75], [1, 0]]) == [{"50%": 0.25, "7": 0.75}, {"50%": 1, "7": 0}]


@pytest.mark.parametrize(
    ("instances", "complaint"),
    [
        ({"x": [[1]]}, "must be an array"),
        ([[[1, 2]]], "each instance must be an object.*'x', 'k'"),
        ([{"x": [[1, 2]], "k": 1}, 5], r"Expected `object`, got `int` - at `\$\[1\]`"),
        ([{"x": [[1, 2]], "k": 1}, {"k": 1}], "instance 1: missing input 'x'"),
        ([{"x": [[1, 2]], "K": 1}], "instance 0: unknown input 'K'"),
        ([{"x": [[1, 2, 3]], "k": 1}], r"'x' expects shape \[-1, 2\] in each row, got \[1, 3\]"),
        ([{"x": [[1, 2], [3]], "k": 1}], "instance 0: input 'x' expects lists of equal lengths"),
        ([{"x": [[1, 2]], "k": 1.5}], "'k' expects integers .* got 1.5"),
    ],
)
def test_mistakes_are_named(instances, complaint):
    with pytest.raises(Invalid, match=complaint):
        Echo(port(shape=(-1, -1, 2)), port("k", "INT32", (-1,))).rows(instances)


def test_a_request_that_needs_thousands_of_runs_is_refused():
    with pytest.raises(TooLarge, match="4096 separate runs"):
        Echo(port(shape=()), batched=False).rows([0] * 5000)


@pytest.mark.parametrize(
    ("entry", "count", "complaint"),
    [
        ("0", 2_000_000, "100000 instances"),
        ("{}", 100_001, "100000 instances"),
        ("{}", 4_000_001, "objects"),
    ],
)
def test_a_flood_of_tiny_instances_is_refused_before_each_becomes_an_object(
    entry, count, complaint
):
    body = f'{{"instances":[{",".join([entry] * count)}]}}'.encode()
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match=complaint):
            Echo(port(shape=()), batched=False).reply(predict, body)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_an_empty_list_stands_for_the_axes_inside_it_too():
    echo = Echo(port(shape=(-1, 2, -1, 8)))
    assert echo.rows([[[], []]]) == [[[], []]]
    assert echo.feeds[0]["x"].shape == (1, 2, 0, 8)
