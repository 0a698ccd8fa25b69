"""Chooses the next token of every row, by the least sampler graph that does all that they ask."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ortserve.workers.ipc.sequence import MOST_TOP_K
from ortserve.workers.ipc.tensors import Array, Shape
from ortserve.workers.runners.generation.buffers import Buffers
from ortserve.workers.runners.generation.sampler_graph import (
    BIASES,
    CHOICES,
    LIKELIEST,
    NOISE,
    PENALTIES,
    RULES,
    SamplingRule,
    Stages,
    TokenTable,
    sampler_graph,
)

# A further race costs a CPU as much as the first, and a GPU less than waiting to ask for it.
_RACES_ON_GPU = 4
# A CPU finds this few of the likeliest tokens much faster than the most.
_USUAL_TOP_K = 64


class Edits(NamedTuple):
    """One row of each of the graph's inputs of these names. None changes nothing."""

    biases: Array | None = None
    penalties: Array | None = None


NO_EDITS = Edits()
# With these, a GPU's decode steps have taken every graph that traffic can ask for.
WARM_UP = (SamplingRule(), SamplingRule(1.0), SamplingRule(1.0, scored=True))


class Sampler:
    def __init__(self, table: TokenTable, on_gpu: bool, open_graph: Callable[[bytes], Any]) -> None:
        self._table = table
        self._on_gpu = on_gpu
        self._races = _RACES_ON_GPU if on_gpu else 1
        self._open_graph = open_graph
        self._sessions: dict[Stages, Any] = {}
        # Of the last decode step that scored any row: tokens, and their log-probabilities.
        self.likeliest: Array
        # The inputs and rows that are not all zeros.
        self._edited: set[tuple[str, int]] = set()

    @property
    def shapes(self) -> dict[str, Shape]:
        return self._table.shapes(self._races)

    def forget_edits(self) -> None:
        """The buffers are new."""
        self._edited = set()

    def choose(
        self,
        buffers: Buffers,
        launch: Callable[[Any], None],
        rules: Sequence[SamplingRule],
        noise: Callable[[int, int], Array],
        edits: Sequence[Edits],
    ) -> list[list[float]]:
        """The fields of a Choice for each rule. `launch` queues a session's run.

        `noise` gives a row's random numbers for its nth race.
        """
        host, count = buffers.host, len(rules)
        undecided = [row for row, rule in enumerate(rules) if rule.temperature]
        host[RULES][:count] = rules
        self._upload_edits(buffers, edits)
        stages = self._stages(rules, bool(undecided))
        if (session := self._sessions.get(stages)) is None:
            session = self._sessions[stages] = self._open_graph(sampler_graph(self._table, stages))
        choices: list[list[float]] = []
        for race in itertools.count(0, self._races):
            for row in undecided:
                host[NOISE][row] = [noise(row, race + n) for n in range(self._races)]
            buffers.upload_rows(RULES, 0, count)
            if undecided:
                buffers.upload_rows(NOISE, 0, undecided[-1] + 1)
            launch(session)
            latest = buffers.download(CHOICES, host[CHOICES][:count]).tolist()
            choices = choices or latest
            for row in undecided:
                choices[row] = latest[row]
            if not (undecided := [row for row in undecided if choices[row][-1] > 0]):
                break
            host[RULES][undecided, -1] = [choices[row][-1] for row in undecided]
        if any(rule.scored for rule in rules):
            self.likeliest = buffers.download(LIKELIEST, host[LIKELIEST][:count]).copy()
        return choices

    def _upload_edits(self, buffers: Buffers, edits: Sequence[Edits]) -> None:
        given = {
            (name, row): values
            for row, each in enumerate(edits)
            for name, values in zip(Edits._fields, each, strict=True)
            if values is not None
        }
        for name, row in self._edited | given.keys():
            buffers.host[name][row] = given.get((name, row), 0)
            buffers.upload_rows(name, row, 1)
        self._edited = set(given)

    def _stages(self, rules: Sequence[SamplingRule], sampled: bool) -> Stages:
        edited = {name for name, _ in self._edited}
        top_k = max(rule.top_k or rule.min_p > 0 for rule in rules) if sampled else 0
        scores = any(rule.scored for rule in rules)
        if self._on_gpu and (edited or top_k or scores):
            # Each graph is captured for every bucket, so one does all that is out of the ordinary.
            return Stages(self._races, True, True, MOST_TOP_K, True)
        most = top_k and (_USUAL_TOP_K if top_k <= _USUAL_TOP_K else MOST_TOP_K)
        return Stages(self._races * sampled, BIASES in edited, PENALTIES in edited, most, scores)
