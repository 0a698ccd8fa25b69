"""Opens, steps and releases the sequences of one model, in the first rows of its KV cache."""

from collections.abc import Callable, Collection
from collections.abc import Generator as Coroutine
from dataclasses import dataclass, field
from math import isfinite
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

from ortserve.workers.ipc.sequence import COUNT, FAULT, NOT_FINITE, Sampling, SequenceTensors
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.buffers import CHUNK
from ortserve.workers.runners.generation.decoder import Decoder
from ortserve.workers.runners.generation.sampler import NO_EDITS, Edits
from ortserve.workers.runners.generation.sampler_graph import Choice, Rule, noise_for

# This few tokens go in faster by the decode steps of all rows than by a prefill of their own.
_MOST_STEPPED = 3
_ANY = Rule()


class Feed(NamedTuple):
    """Tokens for a row's KV cache, and how to choose the one after them."""

    tokens: list[int]
    rule: Rule
    # They replace all that the row has been fed.
    afresh: bool = False
    edits: Edits = NO_EDITS


# One sequence's course: it yields what to feed, is sent each choice, and writes what it keeps.
Script: TypeAlias = Coroutine[Feed, Choice, None]


@dataclass(slots=True, eq=False)
class OpenSequence:
    key: int
    tensors: SequenceTensors
    seed: int
    script: Script
    position: int = 0
    unfed: list[int] = field(default_factory=list)
    rule: Rule = _ANY
    edits: Edits = NO_EDITS
    finished: bool = False

    def follow(self, choice: Choice | None) -> None:
        try:
            self.unfed, self.rule, afresh, self.edits = (
                self.script.send(choice) if choice else next(self.script)
            )
        except StopIteration:
            self.finished = True
        else:
            self.position *= not afresh


class Generator:
    def __init__(
        self,
        decoder: Decoder,
        encode: Callable[[Array], Any] | None,
        script: Callable[[SequenceTensors, Sampling], Script],
    ) -> None:
        self.decoder = decoder
        self.encode = encode
        self._script = script
        self.sequences: dict[int, OpenSequence] = {}
        # None where one has left.
        self._rows: list[OpenSequence | None] = []

    def release_all_but(self, keys: Collection[int]) -> None:
        self.sequences = {key: each for key, each in self.sequences.items() if key in keys}
        self._rows = [each if each and each.key in keys else None for each in self._rows]

    def open(self, key: int, tensors: SequenceTensors, sampling: Sampling) -> None:
        """It goes on from the tokens that it has."""
        sequence = OpenSequence(key, tensors, sampling.seed, self._script(tensors, sampling))
        if len(self.sequences) >= self.decoder.rows:
            raise OverflowError("the KV cache has no free row")
        if None not in self._rows:
            self._rows.append(None)
        row = self._rows.index(None)
        sequence.follow(None)
        self.decoder.open(row, self.encode(tensors.source) if self.encode else None)
        self._rows[row] = self.sequences[key] = sequence

    def advance(self, seconds: float) -> float:
        """Steps until the time is up, or a sequence has finished or has its first token.

        Returns the time that went to prefill.
        """
        rows, end, prefilling = self._compacted(), monotonic() + seconds, 0.0
        silent = [each for each in rows if not each.tensors.state[COUNT]]
        while rows and not any(each.finished for each in rows):
            started = monotonic()
            self._prefill(rows, end)
            prefilling += monotonic() - started
            self._decode_step(rows)
            if monotonic() > end or any(each.tensors.state[COUNT] for each in silent):
                break
        return prefilling

    def close(self) -> None:
        self.release_all_but(())
        self.decoder.close()
        self.encode = None

    def _compacted(self) -> list[OpenSequence]:
        rows = self._rows
        while None in rows:
            if (last := rows.pop()) and None in rows:
                hole = rows.index(None)
                self.decoder.move(len(rows), hole)
                rows[hole] = last
        return [each for each in rows if each]

    def _prefill(self, rows: list[OpenSequence], end: float) -> None:
        """A short prompt goes in whole, and a long one by chunks, between the others' steps."""
        allowed = CHUNK
        for row, sequence in enumerate(rows):
            while len(sequence.unfed) > _MOST_STEPPED and (allowed > 0 or monotonic() < end):
                size = min(CHUNK, len(sequence.unfed) - 1)
                chunk, sequence.unfed = sequence.unfed[:size], sequence.unfed[size:]
                self.decoder.feed(row, chunk, sequence.position)
                sequence.position += size
                allowed -= size

    def _decode_step(self, rows: list[OpenSequence]) -> None:
        side = self.decoder.vocabulary.side
        choices = self.decoder.step(
            [each.unfed[0] for each in rows],
            [each.position for each in rows],
            [each.rule if len(each.unfed) == 1 else _ANY for each in rows],
            lambda row, race: noise_for(rows[row].seed, rows[row].position, race, side),
            [each.edits if len(each.unfed) == 1 else NO_EDITS for each in rows],
        )
        for row, (token, own, watched, checksum, _) in enumerate(choices):
            sequence = rows[row]
            sequence.position += 1
            if not isfinite(checksum):
                sequence.tensors.state[FAULT], sequence.finished = NOT_FINITE, True
            elif len(sequence.unfed) > 1:
                sequence.unfed = sequence.unfed[1:]
            else:
                if sequence.rule.scored:
                    kept = sequence.tensors.likeliest[int(sequence.tensors.state[COUNT])]
                    kept[:] = self.decoder.sampler.likeliest[row, :, : kept.shape[1]]
                sequence.follow(Choice(int(token), own, watched))
