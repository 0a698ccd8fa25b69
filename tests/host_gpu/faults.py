"""Faults that a card, its driver or a library might have, for host memory to show."""

import ctypes

import numpy as np

from ortserve.workers import faults
from ortserve.workers.runners.gpu.buckets import NO_GRAPH
from tests.host_gpu.api import HostApi


def stale_row(rows, before):
    rows[-1] = before[-1]


def wrong_position(rows, before):
    rows[:] = np.roll(rows, 1, axis=0)


def nan(rows, before):
    rows[len(rows) // 2].flat[0] = np.nan


SPOILERS = {"stale row": stale_row, "wrong position": wrong_position, "NaN": nan}


def spoiling(spoil, when):
    """A `launch` whose float32 outputs are spoilt, if `when(graph, binding, rows)`."""
    launch = HostApi.launch

    def spoilt(api, session, binding, options):
        graph, outputs = int(options.get_run_config_entry("gpu_graph_id")), binding.get_outputs()
        if not when(graph, binding, outputs[0].shape()[0]):
            return launch(api, session, binding, options)
        api.wait_for(api.compute)
        for view, before in [(view, view.copy()) for view in map(_view, outputs)]:
            api.afterwards.append(lambda view=view, before=before: spoil(view, before))
        return launch(api, session, binding, options)

    return spoilt


def _view(value):
    memory = (ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    return np.ndarray(value.shape(), np.float32, memory)


def inject(name):
    """For a whole process: "broken", or "NaN from N", which spoils graphs of N rows or more."""
    if name == "broken":
        faults.device_works = lambda: False
        return
    kind, least = name.split(" from ")
    HostApi.launch = spoiling(
        SPOILERS[kind], lambda graph, _, rows: graph != NO_GRAPH and rows >= int(least)
    )
