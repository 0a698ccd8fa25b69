import asyncio
import json
import math
import tracemalloc

import numpy as np
import pytest

from ortserve.app.errors import Invalid
from ortserve.app.protocol.infer import infer
from ortserve.app.protocol.rows import predict
from ortserve.workers.ipc.tensors import DTYPES
from tests.protocol.echo import Echo, body_of, port

# Padding takes a text past the reader for short arrays, and then past one slice.
LENGTHS = pytest.mark.parametrize("filler", [0, 500, 80_000], ids=["short", "medium", "long"])


def echoed(values, datatype, filler):
    zero = {"BOOL": "false", "BYTES": '""'}.get(datatype, "0")
    text = "[" + f"{zero}, " * filler + ", ".join(values) + "]"
    body = body_of(text, (1, filler + len(values)), datatype)
    (output,) = Echo(port(datatype=datatype)).tensors(body)
    assert output["datatype"] == datatype
    return output["data"][filler:]


def binary_request(blob, shape, datatype="FP32", **fields):
    tensor = {"name": "x", "datatype": datatype, "shape": shape}
    tensor["parameters"] = {"binary_data_size": len(blob)}
    head = json.dumps({"inputs": [tensor], **fields}).encode()
    return head + blob, len(head)


@LENGTHS
@pytest.mark.parametrize("datatype", [name for name in DTYPES if "INT" in name])
def test_integers_are_exact_up_to_their_limits_and_refused_beyond(datatype, filler):
    info = np.iinfo(DTYPES[datatype])
    good = [info.min, info.max, info.max - 1]
    assert echoed(list(map(str, good)), datatype, filler) == good
    for beyond in (info.min - 1, info.max + 1):
        with pytest.raises(Invalid, match=f"'x' expects {datatype} values from .* got {beyond}$"):
            echoed([str(beyond)], datatype, filler)


@LENGTHS
@pytest.mark.parametrize(
    ("datatype", "value", "complaint"),
    [
        ("FP32", "true", "expects numbers .* got true"),
        ("FP32", "null", "got null"),
        ("FP32", '"1"', "'x'"),
        ("FP32", "3.5e38", "too large for FP32"),
        ("FP32", "1" + "0" * 350, "too large for FP32"),
        ("FP16", "70000", "too large for FP16"),
        ("BF16", "1e39", "too large for BF16"),
        ("FP64", "1e999", "too large"),
        ("INT32", "1.5", "expects integers .* got 1.5"),
        ("INT32", "1.0", "got 1.0"),
        ("INT64", "false", "got false"),
        ("INT64", "NaN", "got NaN"),
        ("BOOL", "1", "expects true or false .* got 1"),
        ("BYTES", "5", "expects strings .* got 5"),
        ("BYTES", r'"\ud800"', "surrogate"),
        ("BYTES", r'"\udc00 and more"', "surrogate"),
    ],
    ids=lambda value: value[:12],
)
def test_nothing_is_cast(datatype, value, complaint, filler):
    with pytest.raises(Invalid, match=complaint):
        echoed([value], datatype, filler)


@LENGTHS
@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64", "BF16"])
def test_nan_and_infinity_travel_as_bare_words(datatype, filler):
    nan, *rest = echoed(["NaN", "1.5", "-Infinity", "Infinity", "2"], datatype, filler)
    assert math.isnan(nan)
    assert rest == [1.5, -math.inf, math.inf, 2]


def test_strings_that_look_like_words_or_comments_stay_as_they_are():
    model = Echo(port(), port("s", "BYTES"))
    texts = ["NaN", 'a "quoted" Infinity', "http://host/*", "null", "\\", "😀\0", '"data": [1, 2]']
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [math.inf]},
        {"name": "s", "datatype": "BYTES", "shape": [1, 7], "data": texts},
    ]
    assert [output["data"] for output in model.tensors({"inputs": inputs})] == [[math.inf], texts]


def test_a_long_array_inside_a_string_is_left_alone():
    text = '{"data": [' + "1," * 40_000 + "1]}"
    assert echoed([json.dumps(text)], "BYTES", 0) == [text]


@pytest.mark.parametrize("width", [2, 30_000])
def test_a_body_as_people_save_it_gives_the_same_answer(width):
    clean = body_of(str([1.5] * width), (1, width))
    saved = "\ufeff// café\n\n" + json.dumps(json.loads(clean), indent=2) + "\n\n"
    saved = saved.replace("1.5,", '1.5, /* the "first" [ */', 1).replace("\n", "\r\n")
    assert Echo().tensors(saved) == Echo().tensors(clean)
    assert Echo().tensors("\ufeff" + clean) == Echo().tensors(clean)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "empty"),
        ('{"inputs": []}'.encode("utf-16"), "UTF-16"),
        ('{"inputs": [], "id": "café"}'.encode("latin-1"), "UTF-8"),
        (b'{"inputs": [],}', "trailing comma"),
        (b"body.json", r"near 'body.json' \(line 1, column 1\)"),
        (b"{'inputs': []}", "take straight double quotes"),
        (body_of("[1, None]", (1, 2)), "near .*None.*; the words are null"),
        (body_of("[1, nan]", (1, 2)), "near .*nan.*; the words are null"),
        (body_of("[1]", (1, 1))[:-1], "ends early"),
        (b'/* a\nb */ {"id": "1"\n "inputs": []}', r"\(line 3, column 2\)"),
        (body_of("[" + "1,\n" * 30_000 + "1]", (1, 1)) + "}", r"\(line 30001, column 6\)"),
        (body_of("[" + "1," * 30_000 + "7 8]", (1, 1)), "'x': .* near '.*1,7 8]'"),
        (b'{"instances": [[1]]}', 'field `inputs`; .*/v1/models/echo:predict takes {"instances"'),
        (
            b'{"inputs": [{"parameters": {"binary_data_size": 1}, "name": "x", "datatype": "BOOL", '
            b'"shape": [1]}]}\1',
            "Inference-Header-Content-Length, which is missing",
        ),
        (b'{"inputs": []}', "missing input 'x'"),
        (body_of("[1]", (1, 1)).replace('"x"', f'"{"y" * 10_000}"'), "unknown input 'y{80}...';"),
        (body_of("[1]", (-1, 1)), r"expects actual sizes, got \[-1, 1\]"),
        (body_of("[1]", (1,)), r"'x' expects shape \[-1, -1\], got \[1\]"),
        (body_of("1", (1, 1)), "expects an array"),
        (body_of("null", (1, 1)), "'x'"),
        (body_of("[1]", (1, 1), "FP64"), "'x' expects datatype FP32, got 'FP64'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(body, complaint):
    with pytest.raises(Invalid, match=complaint):
        Echo().tensors(body)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (body_of("[1]", (1, 10**12)), "expects 1000000000000 values"),
        (body_of("[" + "0," * 1_500_000 + "0]", (1, 4)), "more values than its shape"),
        (body_of("[]", (10**12, 0)), "is empty, yet"),
        (body_of("[" * 100_000 + "]" * 100_000, (1, 1)), "nested too deeply"),
        (body_of("[" * 200_000 + "1," + "]" * 200_000, (1, 1)), "nested too deeply"),
        ('{"other":' + "[" * 100_000, "nested too deeply"),
        ('{"other":' + '{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[-20:],
)
def test_nothing_is_allocated_on_the_word_of_a_request(body, complaint):
    tracemalloc.start()
    try:
        with pytest.raises(Invalid, match=complaint):
            Echo().tensors(body)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_binary_tensors_are_not_copied_in_either_direction():
    body, length = binary_request(bytes(range(24)), [2, 3], parameters={"binary_data_output": True})
    head, blob = Echo().reply(infer, body, length).chunks
    assert np.shares_memory(np.frombuffer(blob, np.uint8), np.frombuffer(body, np.uint8))
    assert bytes(blob) == bytes(range(24))
    assert json.loads(head)["outputs"][0]["parameters"] == {"binary_data_size": 24}


@pytest.mark.parametrize(
    ("datatype", "blob", "complaint"),
    [
        ("BOOL", b"\1\2", "0 or 1"),
        ("BYTES", b"\1\0\0\0a", "expects 2 values .* got 1"),
        ("BYTES", b"\1\0\0\0a\1\0\0\0\xff", "element 1 is not UTF-8"),
        ("BYTES", b"\xff\xff\xff\xffa", "runs past the end"),
        ("FP32", bytes(7), "expects 8 bytes .* got 7"),
    ],
)
def test_bad_binary_tensors_are_named(datatype, blob, complaint):
    with pytest.raises(Invalid, match=f"'x'.*{complaint}"):
        Echo(port(datatype=datatype)).reply(infer, *binary_request(blob, [1, 2], datatype))


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((-1, -1), {}, (1, 6)),
        ((-1, 3), {}, (2, 3)),
        ((-1, -1, 2), {"max_rows": 4}, (1, 3, 2)),
        ((2, -1), {"batched": False}, (2, 3)),
    ],
)
def test_a_raw_request_gets_its_shape_from_its_size(shape, options, expected):
    model = Echo(port(shape=shape), **options)
    model.reply(infer, bytes(24), 0)
    assert model.feeds[0]["x"].shape == expected
    with pytest.raises(Invalid, match="got 23"):
        model.reply(infer, bytes(23), 0)


def test_free_dimensions_keep_their_order_through_a_reshape():
    model = Echo(port(shape=(-1, 4, -1), graph_shape=(-1, 2, 2, -1)))
    (output,) = model.tensors(body_of(str(list(range(24))), (2, 4, 3)))
    assert model.feeds[0]["x"].shape == (2, 2, 2, 3)
    assert (output["shape"], output["data"]) == ([2, 4, 3], list(range(24)))


@pytest.mark.parametrize(
    ("datatype", "batched", "scores", "expected"),
    [
        ("UINT8", True, "[0, 255, 7, 7]", ["255:1:b", "0:0:a", "7:0:a", "7:1:b"]),
        ("INT8", False, "[-128, 3, 127, 0]", ["127:2", "3:1:b", "0:3"]),
        ("FP16", False, "[NaN, 0.5, -1, 2]", ["2.000000:3", "0.500000:1:b", "-1.000000:2"]),
    ],
)
def test_classification_ranks_scores(datatype, batched, scores, expected):
    body = json.loads(body_of(scores, (2, 2), datatype))
    body["outputs"] = [{"name": "x", "parameters": {"classification": 3}}]
    (output,) = Echo(port(datatype=datatype, labels=("a", "b")), batched=batched).tensors(body)
    assert (output["shape"], output["data"]) == ([2, 2] if batched else [3], expected)


def test_admission_knows_the_timeout_and_comes_before_the_values_are_read():
    model = Echo()
    with pytest.raises(Invalid):
        model.tensors({**json.loads(body_of('["a"]', (1, 1))), "parameters": {"timeout": 250_000}})
    assert model.events == [0.25, "admission"]


@pytest.mark.parametrize("route", ["tensors", "rows", "objects"])
async def test_a_large_body_leaves_turns_for_other_requests(route):
    array = np.random.default_rng(0).random((2, 100_000), np.float32)
    text = json.dumps(array.tolist())
    handler, body = {
        "tensors": (infer, body_of(text, array.shape)),
        "rows": (predict, f'{{"instances":{text}}}'),
        "objects": (predict, json.dumps({"instances": [{"x": row} for row in array.tolist()]})),
    }[route]
    task = asyncio.create_task(Echo().handle(handler, memoryview(body.encode())))
    turns = 0
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns > len(text) // (1 << 17)
    reply = json.loads(b"".join(task.result().chunks))
    values = reply["outputs"][0]["data"] if handler is infer else reply["predictions"]
    np.testing.assert_array_equal(np.array(values, np.float32).reshape(array.shape), array)
