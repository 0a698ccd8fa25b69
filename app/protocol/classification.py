"""The classification extension: an output's best scores as `score:index[:label]` strings."""

import math

import numpy as np

from ortserve.app.formats.entry import Port
from ortserve.workers.ipc.tensors import Array


def classify(scores: Array, port: Port, top: int, batched: bool) -> Array:
    """[rows, top] for a batching model; otherwise [top], over the whole tensor."""
    batched = batched and scores.ndim > 0
    table = scores.reshape((len(scores), math.prod(scores.shape[1:])) if batched else (1, -1))
    whole = table.dtype.kind in "iu"
    if not whole and table.itemsize < 4:
        table = table.astype(np.float32)
    # Both reverse the order without overflow. Ties go to the lower index, and NaN comes last.
    best = np.argsort(~table if whole else -table, axis=1, kind="stable")[:, :top]
    labels = port.labels or port.classes or ()
    values = np.take_along_axis(table, best, axis=1).ravel().tolist()
    texts = []
    for value, index in zip(values, best.ravel().tolist(), strict=True):
        text = f"{value}:{index}" if whole else f"{value:f}:{index}"
        label = labels[index] if index < len(labels) else ""
        texts.append(text if label == "" else f"{text}:{label}")
    return np.array(texts, object).reshape(best.shape if batched else -1)
