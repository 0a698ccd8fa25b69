"""How far one way of running a model strays from another."""

import math

import numpy as np

from ortserve.workers.ipc.tensors import Array, Tensors


def relative_error(actual: Tensors, expected: Tensors) -> float:
    """The worst output's relative L2 error; for whole numbers and text, the share that differs."""
    return max((_error(actual[name], array) for name, array in expected.items()), default=0.0)


def _error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if np.array_equal(actual, expected):
        return 0.0
    if expected.dtype.kind in "biuO":
        return float(np.mean(actual != expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    distance = float(np.linalg.norm(actual[finite] - expected[finite]))
    if not math.isfinite(distance):
        return math.inf
    return distance / max(float(np.linalg.norm(expected[finite])), 1e-30)
