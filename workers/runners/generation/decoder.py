"""Runs a step graph on its fixed buffers. On a GPU a step is two replays and one wait."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runner import Device
from ortserve.workers.runners.generation.attention import SOURCE_LENGTHS, STARTS
from ortserve.workers.runners.generation.buffers import Buffers, Filled, prefix_bytes, token_bytes
from ortserve.workers.runners.generation.encoder import Encoder
from ortserve.workers.runners.generation.export import LOGITS, SOURCE, SOURCE_MASK, TOKENS
from ortserve.workers.runners.generation.memory import CpuMemory
from ortserve.workers.runners.generation.sampler import Edits, Sampler
from ortserve.workers.runners.generation.sampler_graph import SamplingRule, TokenTable
from ortserve.workers.runners.generation.step_graph import LAYOUT, SOURCE_GRAPH, STEP, Layout
from ortserve.workers.runners.gpu.buckets import NO_GRAPH, run_options
from ortserve.workers.runners.gpu.device_api import Memory
from ortserve.workers.runners.gpu.shapes import step_up
from ortserve.workers.sessions import open_session


def read_layout(folder: Path) -> Layout:
    return msgspec.json.decode((folder / LAYOUT).read_bytes(), type=Layout)


class Decoder:
    def __init__(
        self,
        folder: Path,
        vocabulary: TokenTable,
        load_spec: LoadSpec,
        device: Device,
        memory: Memory,
        graphs: bool,
    ) -> None:
        """Call `resize` before anything else."""

        def opened(model: Path | bytes, graphs: bool) -> Any:
            source = model if isinstance(model, bytes) else str(model)
            options = memory.provider_options(graphs)
            return open_session(source, load_spec, device, provider_options=options)

        self.layout = read_layout(folder)
        self.vocabulary = vocabulary._replace(size=self.layout.vocabulary)
        self.rows = 0
        # Of one position's keys and values, and the most that saved prefixes may take together.
        self.token_bytes, self.prefix_bytes = token_bytes(self.layout), 0
        self.bucketed = not isinstance(memory, CpuMemory)
        self.memory = memory
        self.encoder: Encoder | None = None
        self.session = opened(folder / STEP, graphs)
        self.sampler = Sampler(self.vocabulary, self.bucketed, lambda graph: opened(graph, graphs))
        has_source = (folder / SOURCE_GRAPH).exists()
        self._source = opened(folder / SOURCE_GRAPH, False) if has_source else None
        self._graph_ids = itertools.count(1) if graphs else itertools.repeat(NO_GRAPH)
        self._launches: dict[tuple[Any, int], tuple[Any, Any, Any]] = {}
        self._buffers: Buffers
        # For each row: the positions that were written since it was opened, and its source's.
        self._lengths: list[int] = []
        self._source_lengths: list[int] = []
        # And those that take memory, though they may be an earlier sequence's.
        self._touched: list[int] = []

    def resize(self, rows: int) -> None:
        """Drops every sequence."""
        self.close()
        self._buffers = Buffers(self.memory, self.layout, rows, self.sampler.shapes)
        self.sampler.forget_edits()
        self.prefix_bytes = rows * prefix_bytes(self.layout)
        self.rows, self._lengths, self._source_lengths = rows, [0] * rows, [0] * rows
        self._touched = [0] * rows

    @property
    def capacity(self) -> int:
        """The tokens that all rows may hold together."""
        return self.rows * self.layout.share

    def make_room(self, wanted: list[int]) -> None:
        """The first rows are about to hold so many tokens, which must be within the capacity."""
        if self.layout.share == self.layout.context:
            return
        wanted = wanted + [0] * (self.rows - len(wanted))
        self._touched = list(map(max, self._touched, wanted))
        if sum(self._touched) <= self.capacity:
            return
        for row, length in enumerate(wanted):
            if not length:
                self.open(row, None)
            if length < self._touched[row]:
                self._buffers.trim_row(row, length)
        self._touched = wanted

    def close(self) -> None:
        if self.rows:
            self._launches.clear()
            self._buffers.close()
            self.rows = 0

    def open(self, row: int, source: Any) -> None:
        """`source` is the encoder's output for one row, as an OrtValue, or None."""
        self._buffers.clear_row(row, self._filled(row))
        self._lengths[row] = 0
        if self._source is None:
            return
        length = self._source_lengths[row] = source.shape()[1]
        # Only the shapes of any others are read.
        unused = {TOKENS: np.zeros((1, 1), np.int64), SOURCE_MASK: np.ones((1, length), np.int64)}
        read = unused.keys() & {port.name for port in self._source.get_inputs()}
        if not self.bucketed:
            feed = {SOURCE: source} | {name: unused[name] for name in read}
            outputs = self._source.run(None, feed)
            for port, values in zip(self._source.get_outputs(), outputs, strict=True):
                self._buffers.write_row(port.name, row, values)
            return
        binding = self._buffers.bind(self._source, 1, row)
        binding.bind_ortvalue_input(SOURCE, source)
        for name in read:
            binding.bind_cpu_input(name, unused[name])
        self.memory.launch(self._source, binding, run_options(NO_GRAPH, wait=True))

    def move(self, source: int, target: int) -> None:
        self._buffers.move_row(source, target, self._filled(source), self._filled(target))
        for lengths in (self._lengths, self._source_lengths):
            lengths[target] = lengths[source]

    def save(self, row: int, length: int, address: int) -> None:
        """Packs a row's first positions into `length * token_bytes` of the device's memory."""
        self._buffers.save_row(row, length, address)

    def restore(self, row: int, length: int, address: int, saved: int | None = None) -> None:
        """Gives a row just opened the first `length` of the positions that were saved there."""
        self._buffers.restore_row(row, length, address, saved or length)
        self._lengths[row] = length

    def _filled(self, row: int) -> Filled:
        return Filled(self._lengths[row], self._source_lengths[row])

    def feed(self, row: int, tokens: Sequence[int], start: int) -> None:
        """Adds up to CHUNK tokens to one row's cache."""
        buffers, memory = self._buffers, self.memory
        self._lengths[row] = max(self._lengths[row], start + len(tokens))
        buffers.host[TOKENS][: len(tokens)] = tokens
        buffers.host[STARTS][0] = start
        buffers.host[SOURCE_LENGTHS][0] = self._source_lengths[row]
        buffers.upload()
        binding = buffers.bind(self.session, 1, row, len(tokens))
        memory.launch(self.session, binding, run_options(NO_GRAPH, wait=False))
        memory.wait_for(memory.compute)

    def step(
        self,
        tokens: Sequence[int],
        starts: Sequence[int],
        rules: Sequence[SamplingRule],
        noise: Callable[[int, int], Array],
        edits: Sequence[Edits] = (),
    ) -> list[list[float]]:
        """Feeds one token to each of the first rows, and returns what the sampler chose."""
        count, host = len(tokens), self._buffers.host
        rows = self.bucket(count)
        for row, start in enumerate(starts):
            self._lengths[row] = max(self._lengths[row], start + 1)
        host[TOKENS][:count], host[STARTS][:count] = tokens, starts
        host[SOURCE_LENGTHS][:] = self._source_lengths
        if rows > count:
            host[TOKENS][count:rows] = host[STARTS][count:rows] = 0
        self._buffers.upload()
        self._launch(self.session, rows)
        return self.choose(rules, noise, edits)

    def choose(
        self,
        rules: Sequence[SamplingRule],
        noise: Callable[[int, int], Array],
        edits: Sequence[Edits] = (),
    ) -> list[list[float]]:
        """From the logits of the last step. A feed leaves those of its last token in row 0."""
        launch = partial(self._launch, rows=self.bucket(len(rules)))
        return self.sampler.choose(self._buffers, launch, rules, noise, edits)

    def bucket(self, count: int) -> int:
        return min(step_up(count), self.rows) if self.bucketed else count

    def buckets(self) -> list[int]:
        """The numbers of rows that a step may have, from the most."""
        return sorted({self.bucket(count) for count in range(1, self.rows + 1)}, reverse=True)

    def logits(self, count: int) -> Array:
        """Of the last step or feed."""
        return self._buffers.download(LOGITS, np.empty((count, self.vocabulary.size), np.float32))

    def _launch(self, session: Any, rows: int) -> None:
        if (launch := self._launches.get((session, rows))) is None:
            options = run_options(next(self._graph_ids), wait=False)
            launch = self._launches[session, rows] = (
                session,
                self._buffers.bind(session, rows),
                options,
            )
        self.memory.launch(*launch)
