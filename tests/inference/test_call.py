"""`infer`, with real workers and no HTTP."""

import asyncio

import numpy as np
import pytest
import pytest_asyncio
from msgspec.structs import replace

from ortserve.app.errors import Invalid, NotLoaded, Refused, TooLarge
from ortserve.app.inference.call import open_call
from ortserve.app.inference.plans import make_plan
from ortserve.app.settings import MIB, Settings
from ortserve.app.supervision.local import local_inference
from ortserve.workers.ipc.traits import Timing
from tests.graphs import build, constant, node, save, scale, tensor

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODELS = {
    "triple": scale(3),
    # A single row is never split, whatever the timings at warm-up were.
    "wide": scale(3, ("batch", "width")),
    "pair": build(
        [node("Add", ["a", "b"], ["total"]), node("Mul", ["a", "gain"], ["scaled"])],
        [tensor("a", "FP32", ["n", 2]), tensor("b", "FP32", ["n", 2]), tensor("gain", "FP32", [])],
        [tensor("total", "FP32", ["n", 2]), tensor("scaled", "FP32", ["n", 2])],
    ),
    "lookup": build(
        [node("Gather", ["table", "ids"], ["y"])],
        [tensor("ids", "INT64", ["n"])],
        [tensor("y", "FP32", ["n"])],
        [constant("table", [10, 20, 30])],
    ),
    "fill": build(
        [node("Expand", ["seven", "size"], ["y"])],
        [tensor("size", "INT64", [1])],
        [tensor("y", "FP32", [None])],
        [constant("seven", [7])],
    ),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def inference(tmp_path_factory):
    root = tmp_path_factory.mktemp("call")
    paths = [str(save(model, root / f"{name}.onnx")) for name, model in MODELS.items()]
    async with local_inference(
        paths, Settings(device="cpu", workers=2, memory=128 * MIB)
    ) as served:
        yield served


async def infer(inference, name, timeout=None, **inputs):
    with open_call(inference, timeout) as call:
        return await call.infer(call.model(name), inputs)


async def test_many_rows_are_split_and_joined_in_order(inference):
    x = np.arange(4 * 1_200_001, dtype="f4").reshape(-1, 4)
    assert len(inference.find("triple").plan({"x": x}, None).cuts) > 1
    np.testing.assert_array_equal((await infer(inference, "triple", x=x))["y"], x * 3)
    a, b, gain = x[:, :2], x[::-1, 2:], np.array(2, "f4")
    outputs = await infer(inference, "pair", a=a, b=b, gain=gain)
    np.testing.assert_array_equal(outputs["total"], a + b)
    np.testing.assert_array_equal(outputs["scaled"], a * 2)


async def test_one_interrupted_timing_does_not_shred_requests(inference):
    inputs, served = {"x": np.ones((100_000, 4), "f4")}, inference.find("triple").served
    clean = (Timing(1, 1, 2e-5), Timing(64, 1, 3e-5))
    parts = [
        len(make_plan(replace(served, timings=timings), inputs, ("y",)).cuts)
        for timings in (clean, (*clean, Timing(256, 1, 0.02)))
    ]
    assert parts[0] == parts[1]


async def test_only_equal_shared_inputs_merge(inference):
    ones = np.ones((1, 2), "f4")
    calls = [
        infer(inference, "pair", a=ones, b=ones, gain=np.array(n % 3, "f4")) for n in range(60)
    ]
    answers = await asyncio.gather(*calls)
    assert [answer["scaled"][0, 0] for answer in answers] == [n % 3 for n in range(60)]


async def test_an_output_is_passed_on_with_no_copy_and_outlives_later_requests(inference):
    first = (await infer(inference, "wide", x=np.ones((1, 40_000), "f4")))["y"]
    before = inference.slots.held()
    second = (await infer(inference, "wide", x=first))["y"]
    assert inference.slots.held() - before == second.nbytes
    assert (first == 3).all() and (second == 9).all()


@pytest.mark.parametrize("size", [0, 5, 100_000])
async def test_outputs_of_unforeseen_size_arrive_and_are_freed(inference, size):
    answers = await asyncio.gather(
        *(infer(inference, "fill", size=np.array([size + n])) for n in range(9))
    )
    assert [answer["y"].tolist() for answer in answers] == [[7] * (size + n) for n in range(9)]
    del answers
    await asyncio.sleep(0.05)
    assert inference.slots.outside == 0


async def test_an_output_past_the_memory_limit_is_refused(inference):
    with pytest.raises(TooLarge, match="output 'y' is 129 MiB"):
        await infer(inference, "fill", size=np.array([129 * MIB // 4]))


async def test_outputs_of_unforeseen_size_cannot_add_up_past_the_memory_limit(inference):
    size = np.array([50 * MIB // 4])
    answers = await asyncio.gather(
        *(infer(inference, "fill", 60, size=size) for _ in range(4)), return_exceptions=True
    )
    assert sorted(type(answer).__name__ for answer in answers) == ["Refused"] * 2 + ["dict"] * 2
    assert inference.slots.outside == 100 * MIB
    answers.clear()


async def test_held_memory_counts_until_its_block_or_its_call_ends(inference):
    slots = inference.slots
    with open_call(inference, 60) as call:
        call.hold(10 * MIB)
        with await asyncio.to_thread(call.hold, 100 * MIB):
            assert slots.outside == 110 * MIB
            with pytest.raises(TooLarge, match="needs 130 MiB"):
                call.hold(20 * MIB)
            with pytest.raises(Refused, match="is full"), open_call(inference, 60) as other:
                other.hold(20 * MIB)
        assert slots.outside == 10 * MIB
        # As in a thread that outlives its call.
        still_in_use = call.hold(20 * MIB)
    assert slots.outside == 20 * MIB
    still_in_use.release()
    assert slots.outside == 0


async def test_a_request_that_waits_for_its_model_keeps_only_its_transports_lease(inference):
    seen = []

    async def handle():
        seen.append(inference.slots.outside)
        call.hold(20 * MIB)
        if len(seen) == 1:
            raise NotLoaded("triple")

    with open_call(inference, 60) as call:
        call.hold(10 * MIB)
        await call.when_loaded(handle)
    assert seen == [10 * MIB] * 2 and inference.slots.outside == 0


async def test_bulk_calls_that_wait_for_memory_hold_none_meanwhile(inference):
    async def count(feeds):
        with open_call(inference) as call:
            return len(await call.infer_all(call.model("wide"), feeds))

    # Each call takes 96 MiB of the 128, so two that kept a part of it would wait for ever.
    feeds = [{"x": np.ones((1, 2 * MIB), "f4")}] * 6
    assert await asyncio.wait_for(asyncio.gather(count(feeds), count(feeds)), 30) == [6, 6]


async def test_full_memory_refuses_a_request_but_holds_bulk_work_back(inference):
    x = np.ones((MIB, 4), "f4")
    hog = inference.slots.allocate(100 * MIB)
    with pytest.raises(Refused, match="is full"):
        await infer(inference, "triple", 30, x=x)
    waiting = asyncio.ensure_future(infer(inference, "triple", x=x))
    await asyncio.sleep(0.05)
    assert not waiting.done()
    del hog
    assert ((await waiting)["y"] == 3).all()


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("triple", {}, "input 'x' is missing: got none"),
        ("triple", {"z": np.ones(1)}, "unknown input 'z': expected 'x'"),
        ("triple", {"x": np.ones((1, 4))}, "input 'x': expected datatype FP32, got FP64"),
        ("triple", {"x": np.ones((1, 4), ">f4")}, "input 'x': expected datatype FP32, got >f4"),
        ("triple", {"x": np.ones(4, "f4")}, "input 'x': expected shape [-1, 4], got [4]"),
        ("lookup", {"ids": np.array([0, 3])}, "input 'ids': expected values from -3 to 2, got 3"),
    ],
)
async def test_bad_input_is_named_at_the_door(inference, name, inputs, message):
    with pytest.raises(Invalid) as caught:
        await infer(inference, name, **inputs)
    assert str(caught.value) == message
