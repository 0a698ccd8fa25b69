"""The study's helpers, as real processes."""

import asyncio
import os

import psutil
import pytest

from ortserve.app.machine.placement import Seat
from ortserve.app.settings import Settings
from ortserve.app.supervision.processes import studies
from ortserve.workers.process.loading import agreed_size
from tests.graphs import lookup_table, save, scale
from tests.models.layouts import entries
from tests.traps import until

MIB = 1 << 20


async def test_a_stuck_study_holds_up_only_models_as_large_and_then_starts_afresh(
    tmp_path, monkeypatch
):
    def study(name, model):
        return asyncio.ensure_future(helpers.study(*entries(save(model, tmp_path / name))))

    for name, value in {"SLOW_SECONDS": 0.1, "SMALL_BYTES": 0, "FROZEN_SECONDS": 600}.items():
        monkeypatch.setattr(studies, name, value)
    cores = tuple(os.sched_getaffinity(0))
    helpers = studies.Studies([Seat("cpu", {}, cores, 1)], Settings(), cores)
    try:
        stuck = study("stuck.onnx", lookup_table(1, 1))
        await until(lambda: helpers.helpers[0].child)
        psutil.Process(helpers.helpers[0].child.pid).suspend()
        large = study("large.onnx", lookup_table(2, 1))
        small = await asyncio.wait_for(study("small.onnx", scale(2)), 60)
        assert small.traits.inputs[0].datatype == "FP32"
        assert not stuck.done() and not large.done()
        monkeypatch.setattr(studies, "FROZEN_SECONDS", 1)
        for studied in await asyncio.wait_for(asyncio.gather(stuck, large), 60):
            assert studied.traits.inputs[0].datatype == "INT64"
    finally:
        await helpers.stop()


@pytest.mark.parametrize(
    ("measured", "size"),
    [([32, 32], 32), ([0, 32, 33], 33), ([32, 96, -8, 32], 32), ([0, 64, 32, 96, -32], 32)],
)
def test_a_neighbours_load_or_eviction_does_not_pass_for_a_models_size(measured, size):
    assert agreed_size((each * MIB for each in measured).__next__) == size * MIB
