"""Runs parts of an exported decoder on the CPU, to learn what they compute."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import Device
from ortserve.workers.runners.generation.export import PAST, POSITIONS, SOURCE, SOURCE_MASK, TOKENS
from ortserve.workers.sessions import open_session

# Every vocabulary has these ids.
_LOWEST_TOKEN, _HIGHEST_TOKEN = 3, 90
# Packing the weights takes longer than a few runs gain by it.
UNPACKED = {"session.disable_prepacking": "1"}


class Sizes(NamedTuple):
    rows: int
    tokens: int
    # Of the encoder's output; None for all of the example.
    source: int | None = None


class Probe:
    """Gives some tensors of a decoder, and runs only the nodes that they need."""

    def __init__(self, model: onnx.ModelProto, names: Iterable[str], source: Array | None) -> None:
        """`source` is one row of the encoder's output, where there is an encoder."""
        self._names, self._source = list(dict.fromkeys(names)), source
        # Through a file, since a model in memory may not pass 2 GB.
        with tempfile.TemporaryDirectory() as folder:
            part = graphs.part_for(model, self._names)
            graphs.save(part, path := Path(folder, "part.onnx"))
            self._inputs = {
                value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
                for value in part.graph.input
            }
            del part
            as_it_is = LoadSpec(name="", path="", graph_level="none", parameters=UNPACKED)
            self._session = open_session(str(path), as_it_is, Device("cpu", 1))

    def __call__(self, sizes: Sizes) -> Tensors:
        """With the inputs that it made up."""
        feed = self._feed(sizes)
        outputs = self._session.run(self._names, {name: feed[name] for name in self._inputs})
        return feed | dict(zip(self._names, outputs, strict=True))

    def _feed(self, sizes: Sizes) -> Tensors:
        rows, length, _ = sizes
        tokens = np.random.default_rng(0).integers(_LOWEST_TOKEN, _HIGHEST_TOKEN, (rows, length))
        feed: Tensors = {
            TOKENS: tokens,
            POSITIONS: np.tile(np.arange(length), (rows, 1)),
            "cache_position": np.arange(length),
            "attention_mask": np.ones_like(tokens),
        }
        if self._source is not None:
            feed[SOURCE] = self._source[:, : sizes.source].repeat(rows, axis=0)
            feed[SOURCE_MASK] = np.ones(feed[SOURCE].shape[:2], np.int64)
        for name, shape in self._inputs.items():
            if name.startswith(PAST) and len(shape) == 4:
                feed[name] = np.zeros((rows, shape[1], 0, shape[3]), np.float32)
            elif name not in feed:
                raise LoadError(f"the decoder has the input {name!r}, whose use is unknown")
        return feed
