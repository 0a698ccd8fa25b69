"""A real model that misbehaves on request: y = 3x, unless a row's `code` says otherwise."""

import asyncio

import numpy as np
from onnx import TensorProto, helper
from prometheus_client.parser import text_string_to_metric_families

from tests.graphs import build, constant, node, save, tensor
from tests.serving import infer_body, outputs_of

FINE = 0
# ONNX Runtime raises.
RAISE = 107
# Two such rows in one batch ask for a petabyte.
GREEDY = 108
# The lowest integer divided by -1 is a hardware fault.
CRASH = -(2**31)
# Any code above 1000 is that many turns of a loop, at a few microseconds each.
BRIEF = 5_000
SLOW = 300_000
HANG = 2**31 - 1


def _count(code, name):
    return [
        node("Equal", ["code", code], [f"is_{name}"]),
        node("Cast", [f"is_{name}"], [f"{name}_flags"], to=TensorProto.INT64),
        node("ReduceSum", [f"{name}_flags"], [name], keepdims=0),
    ]


def _trap():
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Neg", ["carried"], ["next"])],
        "spin",
        [tensor("turn", "INT64", []), tensor("go", "BOOL", []), tensor("carried", "FP32", [])],
        [tensor("again", "BOOL", []), tensor("next", "FP32", [])],
    )
    nodes = [
        *_count("raise_code", "raising"),
        node("Gather", ["one_zero", "raising"], ["looked_up"]),
        *_count("greedy_code", "greedy"),
        node("Min", ["greedy", "two"], ["at_most_two"]),
        node("Div", ["at_most_two", "two"], ["too_many"]),
        node("Mul", ["too_many", "petabyte"], ["size"]),
        node("ConstantOfShape", ["size"], ["zeros"]),
        node("ReduceSum", ["zeros"], ["allocated"], keepdims=0),
        node("Div", ["code", "minus_one"], ["negated"]),
        node("Neg", ["negated"], ["same"]),
        node("ReduceMax", ["same"], ["highest"], keepdims=0),
        node("Sub", ["highest", "thousand"], ["excess"]),
        node("Cast", ["excess"], ["signed_turns"], to=TensorProto.INT64),
        node("Max", ["signed_turns", "no_turns"], ["turns"]),
        node("Loop", ["turns", "", "looked_up"], ["spun"], body=body),
        node("Mul", ["x", "three"], ["tripled"]),
        # Each row's code reaches its answer, or the study would take it for a shared input.
        node("Equal", ["code", "minus_one"], ["never"]),
        node("Cast", ["never"], ["nothing"], to=TensorProto.FLOAT),
        node("Sum", ["tripled", "nothing", "spun", "allocated"], ["y"]),
    ]
    constants = [
        constant("raise_code", RAISE, np.int32),
        constant("greedy_code", GREEDY, np.int32),
        constant("minus_one", -1, np.int32),
        constant("thousand", 1000, np.int32),
        constant("no_turns", 0, np.int64),
        constant("two", 2, np.int64),
        constant("petabyte", [2**48], np.int64),
        constant("one_zero", [0]),
        constant("three", 3),
    ]
    inputs = [tensor("x", "FP32", ["batch", 4]), tensor("code", "INT32", ["batch", 1])]
    return build(nodes, inputs, [tensor("y", "FP32", ["batch", 4])], constants)


def write_trap(root, name="trap", merged=True):
    save(_trap(), root / name / "model.onnx")
    (root / name / "model.yaml").write_text(f"independent_rows: {str(merged).lower()}\n")
    return root / name


def trap_body(number, code=FINE):
    return infer_body(x=np.full((1, 4), number, "f4"), code=np.array([[code]], "i4"))


def post(client, number, code=FINE, model="trap", **options):
    return client.post(f"/v2/models/{model}/infer", json=trap_body(number, code), **options)


def assert_right(response, number):
    assert outputs_of(response)["y"].tolist() == [[3.0 * number] * 4]


def metric(server, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.02)


async def queue_behind_a_frozen_worker(server, client, codes, **options):
    """Requests 0, 1, ... as tasks, all queued at once. The caller thaws or kills the worker."""
    (worker,) = server.children("workers")
    worker.suspend()
    held = asyncio.ensure_future(post(client, -1, headers={"X-Deadline-Ms": "600000"}))
    await until(lambda: server.http.get("/status").json()["ingresses"][0]["bytes_held"])
    tasks = [asyncio.ensure_future(post(client, n, c, **options)) for n, c in enumerate(codes)]
    await until(lambda: metric(server, "ortserve_queue_depth") == len(codes))
    return worker, held, tasks
