"""Runs an exported decoder on the CPU, to learn what each of its attention blocks computes."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ortserve.workers.faults import LoadError
from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import Device
from ortserve.workers.runners.generation.export import (
    LOGITS,
    PAST,
    POSITIONS,
    SOURCE,
    SOURCE_MASK,
    TOKENS,
    Block,
)
from ortserve.workers.sessions import open_session

ROWS, LENGTH = 2, 11
# Every vocabulary has these ids.
_LOWEST_TOKEN, _HIGHEST_TOKEN = 3, 90
_ROUNDING = 1e-3


@dataclass
class Attention:
    block: Block
    heads: int
    key_heads: int
    width: int
    scale: float
    # [heads, distance]: what is added for a key that far behind its query, as in T5.
    bias: Array | None = None


class Probe:
    def __init__(self, model: onnx.ModelProto, source: Array | None) -> None:
        """`source` is one row of the encoder's output, where there is an encoder."""
        self._model = model
        self._source = source
        self.seen: Tensors = {}

    def attentions(self, blocks: list[Block], others: list[str], context: int) -> list[Attention]:
        """Also leaves in `seen` the tokens that it fed, their logits and the other tensors."""
        names = [n for b in blocks for n in (b.query, b.key, b.scores, b.masked)]
        self.seen = self._evaluate([LOGITS, *names, *others], ROWS, LENGTH)
        found = [self._attention(block) for block in blocks]
        own = [each for each in found if not each.block.cross]
        biases = [self._bias(self.seen, each) for each in own]
        if any(np.abs(bias).max() > _ROUNDING for bias in biases):
            if not all(np.allclose(bias, biases[0], atol=10 * _ROUNDING) for bias in biases):
                raise LoadError("its layers add different values to their attention scores")
            # The first layer alone is cheap enough to run at full length.
            first = own[0].block
            table = self._bias(self._evaluate([first.scores, first.masked], 1, context), own[0])
            for each in own:
                each.bias = table
        return found

    def _attention(self, block: Block) -> Attention:
        key = self.seen[block.key]
        if key.ndim != 4 or key.dtype != np.float32:
            raise LoadError("its cache must be float32, as [rows, heads, tokens, width]")
        _, key_heads, keys, width = key.shape
        query = self.seen[block.query].reshape(ROWS, key_heads, -1, width)
        products = (query @ key.swapaxes(2, 3)).reshape(ROWS, -1, LENGTH, keys).astype(np.float64)
        scores = self.seen[block.scores].reshape(products.shape)
        scale = float(np.vdot(products, scores) / np.vdot(products, products))
        return Attention(block, products.shape[1], key_heads, width, scale)

    def _bias(self, seen: Tensors, attention: Attention) -> Array:
        """As the last token sees it. What is added to all keys alike changes no softmax."""
        block, length = attention.block, seen[TOKENS].shape[1]
        masked, scores = (
            seen[name].reshape(-1, attention.heads, length, length)[0, :, -1, ::-1]
            for name in (block.masked, block.scores)
        )
        added: Array = masked - scores
        return added - added[:, :1]

    def _evaluate(self, names: Iterable[str], rows: int, length: int) -> Tensors:
        names, feed = list(dict.fromkeys(names)), self._feed(rows, length)
        # Through a file, since a model in memory may not pass 2 GB.
        with tempfile.TemporaryDirectory() as folder:
            part = graphs.part_for(self._model, names)
            graphs.save(part, path := Path(folder, "part.onnx"))
            taken = {value.name: feed[value.name] for value in part.graph.input}
            del part
            as_it_is = LoadSpec(name="", path="", graph_level="none", parameters=_UNPACKED)
            session = open_session(str(path), as_it_is, Device("cpu", 1))
            return feed | dict(zip(names, session.run(names, taken), strict=True))

    def _feed(self, rows: int, length: int) -> Tensors:
        tokens = np.random.default_rng(0).integers(_LOWEST_TOKEN, _HIGHEST_TOKEN, (rows, length))
        feed: Tensors = {
            TOKENS: tokens,
            POSITIONS: np.tile(np.arange(length), (rows, 1)),
            "cache_position": np.arange(length),
            "attention_mask": np.ones_like(tokens),
        }
        if self._source is not None:
            feed[SOURCE] = self._source.repeat(rows, axis=0)
            feed[SOURCE_MASK] = np.ones(feed[SOURCE].shape[:2], np.int64)
        for value in self._model.graph.input:
            sizes = [size.dim_value for size in value.type.tensor_type.shape.dim]
            if value.name.startswith(PAST) and len(sizes) == 4:
                feed[value.name] = np.zeros((rows, sizes[1], 0, sizes[3]), np.float32)
            elif value.name not in feed:
                raise LoadError(f"the decoder has the input {value.name!r}, whose use is unknown")
        return feed


# Packing the weights takes longer than one run gains by it.
_UNPACKED = {"session.disable_prepacking": "1"}
