"""Runs parts of an exported decoder on the CPU, to learn what they compute."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runners.generation.export import PAST, POSITIONS, SOURCE, SOURCE_MASK, TOKENS

# Every vocabulary has these ids.
_LOWEST_TOKEN, _HIGHEST_TOKEN = 3, 90


class Sizes(NamedTuple):
    rows: int
    tokens: int
    # Of the encoder's output; None for all of the example.
    source: int | None = None


class TensorProbe:
    """Gives some tensors of a decoder for made-up tokens, running only the nodes they need."""

    def __init__(self, model: onnx.ModelProto, names: Iterable[str], source: Array | None) -> None:
        """`source` is one row of the encoder's output, where there is an encoder."""
        self._inputs, self._source = copy.deepcopy(list(model.graph.input)), source
        self._evaluate = graphs.evaluator(model, names)

    def __call__(self, sizes: Sizes) -> Tensors:
        """With its inputs."""
        tokens = np.random.default_rng(0).integers(_LOWEST_TOKEN, _HIGHEST_TOKEN, sizes[:2])
        source = None if self._source is None else self._source[:, : sizes.source]
        return self._evaluate(export_feed(self._inputs, tokens, source))


def export_feed(
    inputs: Iterable[onnx.ValueInfoProto], tokens: Array, source: Array | None
) -> Tensors:
    """What an export takes to open these sequences, all with this one row of encoder's output."""
    rows, length = tokens.shape
    feed: Tensors = {
        TOKENS: tokens,
        POSITIONS: np.tile(np.arange(length), (rows, 1)),
        "cache_position": np.arange(length),
        "attention_mask": np.ones_like(tokens),
    }
    if source is not None:
        feed[SOURCE] = source.repeat(rows, axis=0)
        feed[SOURCE_MASK] = np.ones(feed[SOURCE].shape[:2], np.int64)
    for value in inputs:
        shape = [size.dim_value for size in value.type.tensor_type.shape.dim]
        if value.name.startswith(PAST) and len(shape) == 4:
            feed[value.name] = np.zeros((rows, shape[1], 0, shape[3]), np.float32)
        elif value.name not in feed:
            raise LoadError(f"the decoder has the input {value.name!r}, whose use is unknown")
    return feed
