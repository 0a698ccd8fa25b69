"""Berths are kept for speed, and must cost no request its room."""

import socket

import numpy as np
import pytest

from app.inference.jobs import Jobs
from app.inference.model import Model
from app.inference.repeats import Layout
from app.inference.slots import Full, Slots
from app.models.entry import ModelEntry, ServedModel, Signature
from workers.arena import Arena, create_memory
from workers.findings import Findings, TensorSpec

MIB = 1 << 20


def small_layout():
    x, y = TensorSpec("x", "FP32", (1,)), TensorSpec("y", "FP32", (1,))
    findings = Findings(inputs=(x,), outputs=(y,), output_shapes={"y": (1,)})
    entry = ModelEntry(name="m", folder="", recipe=None)
    model = Model(ServedModel(load=1, entry=entry, findings=findings, signature=Signature()))
    inputs, outputs = {"x": np.ones(1, "f4")}, {"y": np.ones(1, "f4")}
    return Layout(model, model.plan(inputs, ("y",)), inputs, outputs)


async def test_a_berth_in_mid_arena_gives_way_to_a_large_request_once_it_is_idle():
    slots = Slots(Arena(create_memory(16 * MIB)))
    top, end = socket.socketpair(type=socket.SOCK_DGRAM)
    with top, end:
        jobs = Jobs(0, slots, end, send=[].append)
        lower_half = slots.allocate(8 * MIB)
        berth = jobs.take_berth(small_layout())
        del lower_half
        with pytest.raises(Full):
            slots.allocate(12 * MIB)
        jobs.return_berth(berth)
        del berth
        assert slots.allocate(12 * MIB).offset == 0
        jobs.close()
