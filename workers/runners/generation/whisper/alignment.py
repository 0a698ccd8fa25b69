"""Finds when each token was said, from where some heads of the decoder attend as they read it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import ValueInfoProto

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.speech_model import POSITION_SECONDS, SpeechModel
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runner import Device
from ortserve.workers.runners.generation import export
from ortserve.workers.sessions import open_session

# Part of the cache's key: raise it with any change to what is written.
_REVISION = 1
_WEIGHTS = "attention"


class Aligner:
    def __init__(
        self,
        model: SpeechModel,
        encode: Callable[[Array], Any],
        load_spec: LoadSpec,
        device: Device,
    ) -> None:
        self._model, self._encode, self._load_spec, self._device = model, encode, load_spec, device
        if model.alignment_heads:
            # Writing it takes too long for a request to wait.
            self._graph()

    def ends(self, features: Array, opening: list[int], tokens: list[int], positions: int) -> Array:
        """The second at which each token ends, within the first `positions` of the sound."""
        fed = np.array([[*opening, *tokens]], np.int64)
        feed = {export.TOKENS: fed, export.SOURCE: self._encode(features).numpy()}
        feed[export.POSITIONS] = np.arange(fed.size)[None]
        feed = {port.name: feed[port.name] for port in self._session.get_inputs()}
        weights = self._session.run(None, feed)[0][:, len(opening) :, :positions]
        weights = (weights - weights.mean(1, keepdims=True)) / (
            weights.std(1, keepdims=True) + 1e-9
        )
        width = self._model.median_filter_width
        padded = np.pad(weights, [(0, 0), (0, 0), (width // 2,) * 2], "reflect")
        smooth = [
            np.sort(sliding_window_view(head, width, 1))[..., width // 2].copy() for head in padded
        ]
        # Having read a token, the decoder listens to the next.
        return first_columns(-np.mean(smooth, axis=0)) * POSITION_SECONDS

    @cached_property
    def _session(self) -> Any:
        """Few ask for the times of words, and it holds most of the decoder a second time."""
        return open_session(str(self._graph()), self._load_spec, self._device)

    def _graph(self) -> Path:
        source, heads = self._load_spec.companions["decoder"], self._model.alignment_heads
        return cached(
            source, "alignment", _REVISION, heads, build=lambda to: _write(source, heads, to)
        )


def first_columns(costs: Array) -> Array:
    """Dynamic time warping: where the cheapest path from corner to corner enters each row."""
    rows, columns = costs.shape
    entries, places = np.zeros((rows, columns), np.int64), np.arange(columns)
    totals, diagonal = np.cumsum(costs[0], dtype=np.float64), np.zeros((rows, columns), bool)
    for row in range(1, rows):
        diagonal[row, 1:] = totals[:-1] < totals[1:]
        above = totals[places - diagonal[row]]
        # To enter at a column and go on along the row costs a difference of running sums.
        running = np.cumsum(costs[row], dtype=np.float64)
        entering = above - running + costs[row]
        best = np.minimum.accumulate(entering)
        entries[row] = np.maximum.accumulate(np.where(entering == best, places, 0))
        totals = best + running
    firsts, column = np.zeros(rows, np.int64), columns - 1
    for row in range(rows - 1, 0, -1):
        firsts[row] = entries[row, column]
        column = firsts[row] - diagonal[row, firsts[row]]
    return firsts


def _write(source: str, heads: list[tuple[int, int]], target: Path) -> None:
    """The decoder's pass over one whole text, which gives [heads, tokens, positions]."""
    model = graphs.load_whole(source)
    export.without_cache_branch(model)
    blocks = [block for block in export.Export(model.graph).blocks() if block.cross]
    node, chosen = Builder("alignment"), []
    for layer, head in heads:
        scores = blocks[layer].scores
        shape = node("Concat", [-1], node("Gather", node("Shape", scores), [-2, -1]), axis=0)
        chosen.append(node("Gather", node("Reshape", scores, shape), [head]))
    node("Softmax", node("Concat", *chosen, axis=0), axis=2, into=_WEIGHTS)
    del model.graph.output[:]
    model.graph.output.append(ValueInfoProto(name=_WEIGHTS))
    graphs.replace_nodes(model.graph, [*model.graph.node, *node.take()])
    graphs.drop_unread_inputs(model.graph)
    graphs.save(model, target)
