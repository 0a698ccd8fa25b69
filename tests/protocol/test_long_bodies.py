"""What would become many objects at once is counted first, or read in slices."""

import asyncio
import base64
import json
import random
from unittest import mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.protocol import instances
from ortserve.app.protocol.documents import STRINGS, read_document
from ortserve.app.protocol.exchange import Request
from ortserve.app.protocol.multipart import from_base64, read_row
from ortserve.app.protocol.reading import read_plain
from ortserve.app.protocol.scanning import has_more_characters
from tests.graphs import build, node, tensor
from tests.http.test_flat_memory import as_form
from tests.images.files import saved
from tests.models.layouts import write
from tests.protocol.echo import Echo, body_of
from tests.protocol.fuzzing import tiny_slices
from tests.protocol.test_fuzz import seeded
from tests.serving import serving
from tests.tasks import hub_models

RAW = msgspec.json.Decoder(list[msgspec.Raw])
values = st.sampled_from(["NaN", "-Infinity", "1"]) | st.lists(
    st.sampled_from(['"', "\\", "//", "/*", "NaN", "a" * 9])
).map(lambda parts: json.dumps("".join(parts)))
remarks = st.lists(st.sampled_from(['"', "\\", "*", " /", "NaN", "a" * 9])).map("".join)
comments = st.just("") | remarks.map("//{}\n".format) | remarks.map("/*{}*/".format)


@seeded
@given(st.lists(st.tuples(comments, values), min_size=1), st.booleans())
def test_comments_and_words_are_found_wherever_a_slice_ends(entries, writable):
    text = f"[{','.join(comment + value for comment, value in entries)}]".encode()
    with tiny_slices():
        found, _ = asyncio.run(
            read_document(memoryview(bytearray(text) if writable else text), RAW)
        )
    assert [bytes(each).decode() for each in found] == [value for _, value in entries]


@pytest.mark.parametrize("start", [b"[", b'[/* " */', b"\xef\xbb\xbf["])
def test_no_comment_hides_strings_from_their_count(start):
    found, _ = asyncio.run(read_document(start + b'"{[",' * 99_998 + b'""]', RAW, STRINGS))
    assert len(found) == 99_999
    with pytest.raises(TooLarge, match="over 100000 strings"):
        asyncio.run(read_document(start + b'"a",' * 100_000 + b'""]', RAW, STRINGS))


@seeded
@given(st.lists(st.text('a"\\é中😀')), st.booleans())
def test_characters_are_never_overcounted(texts, escaped):
    text = json.dumps(texts, ensure_ascii=escaped, indent=9).encode()
    with tiny_slices():
        assert not asyncio.run(has_more_characters(text, sum(map(len, texts))))


def test_a_flood_of_keys_or_sizes_is_refused():
    body = json.loads(body_of("[1]", (1, 1)))
    with pytest.raises(TooLarge, match="over 150000 keys"):
        Echo().tensors(body | {"outputs": [{"name": "x"}] * 150_000})
    with pytest.raises(TooLarge, match="over 150000 keys"):
        Echo().rows([dict.fromkeys(range(150_001), 1)])
    with pytest.raises(Invalid, match="shapes may take at most"):
        Echo().tensors(body_of("[1]", [1] * 200_000))


def test_rows_are_decoded_a_run_at_a_time_and_keep_their_numbers():
    rows = [{"x": [number] * 500} for number in range(300)]
    with mock.patch.object(instances, "read_document", wraps=read_document) as reading:
        assert Echo().rows(rows) == [row["x"] for row in rows]
    assert max(len(each.args[0]) for each in reading.call_args_list) < 200_000
    with pytest.raises(Invalid, match=r"\$\[300\]"):
        Echo().rows([*rows, 1])


def test_a_long_row_is_read_as_a_short_one():
    text = b'{"a":[[],{},"\\u00e9",1.5,-2,true,null,-Infinity]%b}'
    assert read_plain(text % (b" " * 3_000_000)) == json.loads(text % b"")


@pytest.mark.parametrize("size", [0, 1, 500_000, 500_001, 500_002])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_base64_is_decoded_across_slices(size, encode):
    content = random.Random(0).randbytes(size)
    assert from_base64(encode(content).decode()) == content


def test_the_json_in_a_form_is_counted_before_it_is_parsed():
    form, call = as_form(b"a", top_k=json.dumps([[]] * 50_000)), mock.Mock()
    headers = {b"content-type": form["headers"]["content-type"].encode()}
    read_row(Request("", None, headers, form["content"], call, None), {})
    assert call.hold.call_args.args[0] >= 50_000 * 64


def test_pictures_to_embed_are_not_held_to_the_limit_on_characters(tmp_path):
    folder = hub_models.colours(tmp_path / "eyes", "task: image-embeddings")
    nodes = [node("ReduceMean", ["pixel_values"], ["pooler_output"], axes=[2, 3], keepdims=0)]
    pixels = tensor("pixel_values", "FP32", ["batch", 3, "height", "width"])
    graph = build(nodes, [pixels], [tensor("pooler_output", "FP32", ["batch", 3])])
    file = saved(Image.new("RGB", (9, 7), "red")).ljust(16_000_000, b"\0")
    body = {"input": "data:image/png;base64," + base64.b64encode(file).decode(), "normalize": False}
    with serving(write(folder, {"model.onnx": graph})) as server:
        reply = server.http.post("/v1/embeddings", json=body)
    assert reply.json()["data"][0]["embedding"] == pytest.approx([1, -1, -1])
