"""A bound runner beside plain ONNX Runtime, and the ways in which a worker drives it."""

import os
from functools import partial

import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace

from ortserve.workers.ipc.arena import Arena, create_memory
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from ortserve.workers.runner import Device
from ortserve.workers.runners.gpu import buffers
from ortserve.workers.runners.gpu.bound import RECURRENCES
from ortserve.workers.runners.gpu.card import Card
from ortserve.workers.runners.gpu.opening import Opener
from ortserve.workers.runners.gpu.overlap import BoundBatch
from ortserve.workers.runners.gpu.pages import Pages
from ortserve.workers.runners.gpu.warm_up import warm_up
from tests.serving import wait_until
from tests.workers.gpu.models import Slots

PIECE = 4096
on_host = pytest.mark.parametrize("rig", ["cpu"], indirect=True)
# CUDA locks by address, so a GPU's arenas must stay mapped for as long as the process lives.
LOCKED_ARENAS = []


class Rig:
    def __init__(self, kind, api, path):
        descriptor = create_memory(1 << 21)
        self.arena = Arena(descriptor)
        os.close(descriptor)
        self.slots = Slots(self.arena)
        self.device = Device(kind, 1, [self.arena])
        self.api = api
        self.card = Card(Pages(api, [self.arena], PIECE))
        self.path = path
        self.runners = []

    def bind(self, traits, **settings):
        load_spec = self.load_spec = LoadSpec(name="m", path=str(self.path), tf32=False, **settings)
        opener = Opener(load_spec.path, load_spec, traits, self.device, self.card)
        runner, self.finding = opener.best(partial(warm_up, load_spec=load_spec))
        self.runners.append(runner)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.reference = onnxruntime.InferenceSession(load_spec.path, options)
        return runner

    def note_launches(self, monkeypatch):
        """A list that gets each later launch's graph id and binding."""
        launches, launch = [], self.api.launch

        def note(session, binding, options):
            launches.append((int(options.get_run_config_entry("gpu_graph_id")), binding))
            launch(session, binding, options)

        monkeypatch.setattr(self.api, "launch", note)
        return launches

    def leave_out(self, step, monkeypatch):
        """A call of the device does nothing, on all streams or on the one that the step names."""
        monkeypatch.setattr(buffers, "SMALL_BYTES", 0)
        name, api = step.split()[0], self.api
        skipped = {"follow uploads": api.compute, "follow compute": api.downloads}
        call = getattr(api, name)
        monkeypatch.setattr(
            api, name, lambda first, *rest: first != skipped.get(step, first) and call(first, *rest)
        )

    def check(self, items):
        for item in items:
            assert list(item.outputs) == list(item.wanted)
            expected = self.reference.run(item.wanted, item.inputs)
            for actual, alone in zip(item.outputs.values(), expected, strict=True):
                np.testing.assert_allclose(actual, alone, rtol=1e-4, atol=1e-4, strict=True)


def sequence(rng, rows, length):
    x = rng.standard_normal((rows, 3, length, 5), np.float32)
    return {"x": x, "mask": np.ones((rows, length), np.float32)}


def some_of(rng, names):
    return [str(name) for name in rng.permutation(names)[: rng.integers(1, len(names) + 1)]]


def run_overlapped(runner, batches):
    """As a worker does: the next batch starts before the last one is finished."""
    earlier = None
    for items in batches:
        running = runner.start(items)
        assert isinstance(running, BoundBatch), "the batch went through run()"
        if earlier:
            earlier.finish()
        earlier = running
    while not earlier.done():
        pass
    earlier.finish()


def goes_through_run(runner, items):
    running = runner.start(items)
    running.finish()
    return not isinstance(running, BoundBatch)


def recur(runner, make):
    """Batches come until their shape has earned its bucket. Returns what the scheduler is told."""
    for _ in range(RECURRENCES):
        assert not runner.is_due()
        runner.start(make()).finish()
    wait_until(runner.is_due)
    return runner.adapt()


def scale_traits(**changes):
    inputs, outputs = ((TensorSpec(name, "FP32", ("batch", 4)),) for name in "xy")
    shapes = {"y": (("x", 0), 4)}
    known = ModelTraits(inputs=inputs, outputs=outputs, independent_rows=True, output_shapes=shapes)
    return replace(known, **{"max_units": 8} | changes)
