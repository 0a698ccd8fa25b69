"""How weights and rows are rounded to 8 bits, and which way a layer can bear. Plain NumPy."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ortserve.workers.ipc.tensors import Array

BLOCK = 64
TINY = np.float32(1e-20)
# A layer's error is estimated on this many of its outputs.
_JUDGED_COLUMNS = 64
# Smoothing costs a pass over the rows, so it must take at least this share off the error.
_LEAST_SMOOTHING_GAIN = 0.25
_ZEROS = (128, 96, 64, 32, 16, 8, 4, 1, 160, 192)


@dataclass(frozen=True)
class Rounding:
    # One scale for each row, one for each block of a row, or none.
    unit: Literal["row", "block", "float"]
    # Inputs are multiplied by these and weights divided, so that no channel sets every row's scale.
    smoothing: Array | None = None
    # The byte that stands for 0 in a row. After a GELU nearly all the range is wanted above it.
    zero: int = 128


def by_column(weights: Array) -> tuple[Array, Array]:
    """[inputs, outputs] as int8, and each column's scale.

    Without VNNI, a CPU adds the products of two neighbouring weights in 16 bits, and saturates.
    No two of these add up to more than 128, so 255 times that fits and every CPU gives one answer.
    """
    pairs = _largest(weights[:-1:2] + weights[1::2], 0)
    scales = np.maximum(np.maximum(pairs, _largest(weights, 0)), TINY) / np.float32(127)
    return np.rint(weights / scales).astype(np.int8), scales


def by_block(rows: Array, size: int) -> tuple[Array, Array]:
    """[rows, blocks, size] as int8, and each block's scale. The last block is filled with zeros."""
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % size)]).reshape(len(rows), -1, size)
    scales = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), TINY) / np.float32(127)
    return np.rint(blocks / scales).astype(np.int8), scales


def cheapest(rows: Array, matrices: list[Array], limit: float) -> Rounding:
    """The quickest way whose error on these rows is within the limit, for each of the matrices."""
    judged = [each[:, :: max(1, each.shape[1] // _JUDGED_COLUMNS)].copy() for each in matrices]
    exact = [rows @ each for each in judged]

    def error(rounding: Rounding) -> float:
        return max(map(_error, _imitated(rows, judged, rounding), exact))

    smoothing = _smoothing(rows, matrices)
    best = Rounding("row", None, _best_zero(rows))
    smoothed = Rounding("row", smoothing, _best_zero(rows * smoothing))
    least, lower = error(best), error(smoothed)
    if lower < least and (least > limit or lower < least * (1 - _LEAST_SMOOTHING_GAIN)):
        best, least = smoothed, lower
    if least <= limit:
        return best
    blocks = Rounding("block"), Rounding("block", smoothing)
    return next((each for each in blocks if error(each) <= limit), Rounding("float"))


def floored(sizes: Array, share: float = 1) -> Array:
    """A channel that the samples leave quiet may be loud on other inputs.

    After a ReLU most can be silent, so the floor is a share of the median of the rest.
    """
    heard = sizes[sizes >= sizes.max() / 1e3]
    return np.asarray(np.maximum(sizes, np.median(heard) * share + TINY))


def _largest(array: Array, axis: int) -> Array:
    return np.asarray(np.maximum(array.max(axis, initial=0), -array.min(axis, initial=0)))


def _steps(highest: Array, lowest: Array, zero: int) -> Array:
    """For each row, the least scale at which no value is clipped."""
    return np.asarray(np.maximum(np.maximum(highest / (255 - zero), lowest / -zero), TINY))


def _best_zero(rows: Array) -> int:
    highest, lowest = rows.max(axis=1), rows.min(axis=1)
    return min(_ZEROS, key=lambda zero: np.log(_steps(highest, lowest, zero)).mean())


def _smoothing(rows: Array, matrices: list[Array]) -> Array:
    """Shares each channel's size evenly between the inputs and the weights."""
    scaled = np.abs(rows) / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), TINY)
    inputs = floored(scaled.max(axis=0))
    weights = np.max([_largest(each, 1) for each in matrices], axis=0)
    factors: Array = np.sqrt(np.maximum(weights, weights.mean() / 100 + TINY) / inputs)
    return np.asarray(factors / np.median(factors), np.float32)


def _imitated(rows: Array, matrices: list[Array], rounding: Rounding) -> list[Array]:
    def blocked(array: Array) -> Array:
        blocks: Array = np.multiply(*by_block(array, BLOCK))
        return blocks.reshape(len(array), -1)[:, : array.shape[1]]

    if (smoothing := rounding.smoothing) is not None:
        rows, matrices = rows * smoothing, [each / smoothing[:, None] for each in matrices]
    if rounding.unit == "block":
        rows = blocked(rows)
        return [rows @ blocked(each.T).T for each in matrices]
    steps = _steps(rows.max(axis=1), rows.min(axis=1), rounding.zero)[:, None]
    rows = np.rint(rows / steps) * steps
    return [rows @ np.multiply(*by_column(each)) for each in matrices]


def _error(actual: Array, exact: Array) -> float:
    """Against what tells rows apart, and row by row, since one token may dwarf all others."""
    signal = np.linalg.norm(exact - np.median(exact, axis=0), axis=1)
    shares = np.linalg.norm(actual - exact, axis=1) / (np.maximum(signal, np.median(signal)) + TINY)
    return float(np.sqrt(np.mean(shares**2)))
