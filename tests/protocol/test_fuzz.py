"""No body makes a decoder raise anything but a refusal, and slicing changes no answer."""

import asyncio
import contextlib
import json

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ortserve.app.errors import RequestError
from ortserve.app.protocol.nesting import has_more_entries
from ortserve.app.protocol.reading import read_long_values
from ortserve.workers.ipc.tensors import DTYPES
from tests.protocol.echo import Echo, body_of, port
from tests.protocol.fuzzing import exercise, make_models, tiny_slices

seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
models = st.sampled_from(make_models())
scalars = st.one_of(
    st.integers(-3, 300),
    st.integers(),
    st.floats(),
    st.sampled_from([None, True, False, 10**12, 10**400, "", "é,]", "\ud800"]),
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xso?"), inner),
    max_leaves=8,
)
slicing = st.sampled_from([tiny_slices, contextlib.nullcontext])


@st.composite
def requests(draw):
    """A good request for both routes, with up to two of its fields replaced."""
    model = draw(models)
    datatype = model.signature.inputs["x"].datatype
    data = {"BOOL": [True, False], "BYTES": ["a", "b"]}.get(datatype, [1, 2])
    tensor = {"name": "x", "datatype": datatype, "shape": [1, 2], "data": data, "parameters": {}}
    output = {"name": "x", "parameters": {"classification": 0, "binary_data": False}}
    body = {"inputs": [tensor], "outputs": [output], "instances": [data], "id": ""}
    body["parameters"] = {"timeout": 0, "binary_data_output": False}
    holders = [body, tensor, output, output["parameters"], body["parameters"]]
    places = [(holder, key) for holder in holders for key in holder]
    places += [(tensor["parameters"], "binary_data_size"), (data, 0), (tensor["shape"], 0)]
    places += [(body["instances"], 0), (body, "instances"), (tensor, "data")] * 2
    for index in draw(st.lists(st.integers(0, len(places) - 1), max_size=2)):
        holder, key = places[index]
        holder[key] = draw(values)
    return model, json.dumps(body).encode()


@seeded
@given(requests(), slicing)
def test_wrong_fields_are_refused_or_answered(request, sliced):
    with sliced():
        exercise(*request)


@seeded
@given(requests(), slicing, st.integers(0, 300), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_bodies_are_refused_or_answered(request, sliced, place, cut, patch):
    model, body = request
    with sliced():
        exercise(model, body[:place] + patch + body[place + cut :])


@seeded
@given(models, st.lists(st.integers(0, 3), max_size=3), st.binary(max_size=24), st.booleans())
def test_binary_sections_are_refused_or_answered(model, shape, blob, raw):
    tensor = {"name": "x", "datatype": model.signature.inputs["x"].datatype, "shape": shape}
    tensor["parameters"] = {"binary_data_size": len(blob)}
    head = b"" if raw else json.dumps({"inputs": [tensor]}).encode()
    exercise(model, head + blob, len(head))


@seeded
@given(st.data(), st.sampled_from([d for d in DTYPES if d not in ("BF16", "BYTES")]), slicing)
def test_any_array_comes_back_unchanged_on_both_routes(data, datatype, sliced):
    shapes = arrays.array_shapes(min_dims=2, max_dims=4, max_side=4)
    array = data.draw(arrays.arrays(DTYPES[datatype], shapes))
    model = Echo(port(datatype=datatype, shape=(-1,) * array.ndim))
    text = json.dumps(array.tolist(), indent=data.draw(st.sampled_from([None, 1])))
    with sliced():
        (output,) = model.tensors(body_of(text, array.shape, datatype))
        rows = model.rows(text)
    flat = np.array(output["data"], array.dtype)
    np.testing.assert_array_equal(flat.reshape(output["shape"]), array, strict=True)
    np.testing.assert_array_equal(np.array(rows, array.dtype), array, strict=True)


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from(["[", "]", ",", ",", "1", "23,", "456,", " ", "],[", "NaN"])))
def test_slices_accept_exactly_what_is_json(tokens):
    text = "[1,2,3,4,5,6,7," + "".join(tokens) + "8]"
    try:
        json.loads(text)
        count = len(text.translate({ord(c): " " for c in "[],"}).split())
    except ValueError:
        count = None
    with tiny_slices():
        try:
            Echo().tensors(body_of(text, (1, count or 10**6)))
        except RequestError as error:
            assert count is None and "values for its shape" not in str(error)
        else:
            assert count is not None


@seeded
@given(st.lists(st.lists(st.text('"\\\\[]{},a'), min_size=2, max_size=2), min_size=1))
def test_strings_are_read_in_slices_as_they_are_whole(rows):
    text = json.dumps(rows).encode()
    with tiny_slices():
        values = asyncio.run(read_long_values(text, "x", "BYTES"))
    assert values.tolist() == [each for row in rows for each in row]


@seeded
@given(st.lists(st.lists(st.text('"\\\\[]{},a'), min_size=2, max_size=2), min_size=1))
def test_punctuation_inside_strings_is_not_taken_for_structure(rows):
    text = json.dumps(rows).encode()
    with tiny_slices():
        assert Echo(port(datatype="BYTES")).rows(rows) == rows
        assert asyncio.run(has_more_entries(text, len(rows) - 1))
        assert not asyncio.run(has_more_entries(text, len(rows)))
