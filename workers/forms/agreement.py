"""How far one way of running a model strays from another."""

import math
from collections.abc import Sequence

import numpy as np

from ortserve.workers.ipc.tensors import Array, Tensors


def relative_error(actual: Tensors, expected: Tensors) -> float:
    """The worst output's relative L2 error; for whole numbers and text, the share that differs."""
    return max((_error(actual[name], array) for name, array in expected.items()), default=0.0)


def logit_error(actual: Tensors, expected: Tensors) -> float:
    """What is added to all of a token's logits means nothing, and can dwarf them."""
    means = {name: array.mean(axis=-1, keepdims=True) for name, array in expected.items()}
    return relative_error(*({n: t[n] - means[n] for n in means} for t in (actual, expected)))


def divergence(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """The mean Kullback-Leibler divergence of next tokens, from their logits."""
    each = []
    for got, wanted in zip(actual, expected, strict=True):
        for name, logits in wanted.items():
            source, form = _log_softmax(logits), _log_softmax(got[name])
            each.append((np.exp(source) * (source - form)).sum(axis=-1).ravel())
    return float(np.concatenate(each).mean())


def labels_kept(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """The share of rows of logits whose highest is the same."""
    kept = [
        np.ravel(got[name].argmax(axis=-1) == logits.argmax(axis=-1))
        for got, wanted in zip(actual, expected, strict=True)
        for name, logits in wanted.items()
    ]
    return float(np.concatenate(kept).mean())


def worst_row_error(actual: Sequence[Tensors], expected: Sequence[Tensors]) -> float:
    """Each answer is one row's, and an average would hide the one that is wrong.

    A row near zero, such as a classifier's doubt, is measured against an ordinary row's size.
    """
    errors = []
    for name, first in expected[0].items():
        pairs = [(got[name], wanted[name]) for got, wanted in zip(actual, expected, strict=True)]
        each = np.array([_error(*pair) for pair in pairs])
        if first.dtype.kind != "f":
            errors.append(each.mean())
            continue
        sizes = np.array([_root_mean_square(wanted) for _, wanted in pairs])
        errors.append((each * np.minimum(1, sizes / sizes.mean())).max())
    return float(np.max(errors))


def _root_mean_square(array: Array) -> float:
    finite = array[np.isfinite(array)].astype(np.float64)
    return max(float(np.linalg.norm(finite)) / math.sqrt(finite.size or 1), 1e-30)


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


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
