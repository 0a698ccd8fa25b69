"""A large message is parsed in slices, and gives what protobuf would."""

import asyncio
import contextlib
import types
import weakref
from unittest import mock

import numpy as np
import pytest

from ortserve.app.errors import Invalid, TooLarge
from ortserve.app.ingress.grpc import codec
from ortserve.app.ingress.grpc.front import GrpcFront
from ortserve.app.ingress.grpc.wire import field_start
from ortserve.workers.ipc.tensors import DTYPES
from tests import rpc
from tests.protocol.echo import Echo, port

COUNT = 150_000


def read(data, datatype="INT64"):
    model = Echo(port(datatype=datatype, shape=(-1,)))
    with mock.patch.object(codec, "parse", wraps=codec.parse) as parse:
        request, parted = codec.parse_infer(model, data)
        inputs = asyncio.run(codec.read_inputs(model, request, parted, model))
    assert max(len(each.args[1]) for each in parse.call_args_list) < COUNT
    return inputs["x"]


def field(number, content):
    return field_start(number, len(content)) + content


@pytest.mark.parametrize("datatype", rpc.CONTENTS)
def test_typed_contents_come_out_as_they_went_in(datatype):
    # Integers of every length, so that slices end within them.
    numbers = np.random.default_rng(0).integers(-(1 << 62), 1 << 62, COUNT) >> np.arange(COUNT) % 64
    x = numbers.astype(str if datatype == "BYTES" else DTYPES[datatype]).astype(DTYPES[datatype])
    found = read(rpc.request("echo", True, x=x).SerializeToString(), datatype)
    assert found.dtype == x.dtype
    assert np.array_equal(found, x)


def test_contents_may_be_unpacked_in_parts_and_among_unknown_fields():
    tensor = rpc.pb.ModelInferRequest.InferInputTensor(name="x", datatype="INT64", shape=[50_002])
    unknown = b"\xa0\x06\x01" + b"\xa5\x06abcd"
    contents = field(5, b"\x18\x07" * 50_000 + unknown) + field(5, field(3, b"\x08\x09"))
    data = unknown + field(5, contents + unknown + tensor.SerializeToString())
    assert read(data).tolist() == [7] * 50_000 + [8, 9]


@pytest.mark.parametrize(
    ("stated", "words"), [(COUNT - 1, "more values than its shape"), (1 << 30, f"got {COUNT}")]
)
def test_miscounted_contents_are_refused(stated, words):
    message = rpc.request("echo", True, x=np.ones(COUNT, "i8"))
    message.inputs[0].shape[0] = stated
    with pytest.raises(Invalid, match=words):
        read(message.SerializeToString())


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (field(6, b"") * 70_000, TooLarge, "over 65536 fields"),
        (field(5, field(3, b"\1" * 2_000_000)), TooLarge, "at most 1 MiB"),
        (field(7, bytes(50_000))[:-1], Invalid, "not a valid ModelInferRequest"),
        (b"\xff" * 50_000, Invalid, "not a valid ModelInferRequest"),
    ],
    ids=["outputs", "shape", "cut short", "no message"],
)
def test_floods_and_damage_are_refused(data, kind, words):
    with pytest.raises(kind, match=words):
        read(data)


def test_the_sweep_for_stalled_calls_keeps_none_that_has_ended():
    class Unhurried:
        unsent_bytes = 0

        def is_backed_up(self):
            return False

    @types.coroutine
    def sleep(_):
        yield

    front = GrpcFront(None)
    front.running[Unhurried()] = None
    seen = weakref.ref(*front.running)
    with mock.patch("asyncio.sleep", sleep), contextlib.closing(front.end_stalled()) as sweeping:
        for _ in range(2):
            sweeping.send(None)
        front.running.clear()
        assert seen() is None
