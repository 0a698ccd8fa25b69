"""Opens, steps and releases the sequences of one model. They fill the first rows of its cache."""

from collections.abc import Callable, Collection
from collections.abc import Generator as Coroutine
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

from ortserve.workers.ipc.sequence import COUNT, Sampling, SequenceTensors
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.buffers import CHUNK
from ortserve.workers.runners.generation.choice import Choice, Rule, noise_for
from ortserve.workers.runners.generation.decoder import Decoder

# This few tokens go in faster by the steps of all rows than by a run of their own.
_MOST_STEPPED = 3
_ANY = Rule()


class Feed(NamedTuple):
    """Tokens for a row's cache, and the rule for the one after them."""

    tokens: list[int]
    rule: Rule
    # They replace all that the row has been fed.
    afresh: bool = False


# One sequence's course: it yields what to feed, is sent each choice, and writes what it keeps.
Script: TypeAlias = Coroutine[Feed, Choice, None]


@dataclass(slots=True, eq=False)
class Sequence:
    key: int
    tensors: SequenceTensors
    seed: int
    script: Script
    position: int = 0
    unfed: list[int] = field(default_factory=list)
    rule: Rule = _ANY
    finished: bool = False

    def follow(self, choice: Choice | None) -> None:
        try:
            self.unfed, self.rule, afresh = (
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
        self.sequences: dict[int, Sequence] = {}
        # None where one has left.
        self._rows: list[Sequence | None] = []

    def release_all_but(self, keys: Collection[int]) -> None:
        self.sequences = {key: each for key, each in self.sequences.items() if key in keys}
        self._rows = [each if each and each.key in keys else None for each in self._rows]

    def open(self, key: int, tensors: SequenceTensors, sampling: Sampling) -> None:
        """It goes on from the tokens that it has."""
        sequence = Sequence(key, tensors, sampling.seed, self._script(tensors, sampling))
        if len(self.sequences) >= self.decoder.rows:
            raise OverflowError("the cache has no free row")
        if None not in self._rows:
            self._rows.append(None)
        row = self._rows.index(None)
        sequence.follow(None)
        self.decoder.open(row, self.encode(tensors.source) if self.encode else None)
        self._rows[row] = self.sequences[key] = sequence

    def advance(self, seconds: float) -> float:
        """Steps until the time is up, or a sequence has finished or has its first token.

        Returns the time that went to prompts.
        """
        rows, end, feeding = self._compacted(), monotonic() + seconds, 0.0
        silent = [each for each in rows if not each.tensors.state[COUNT]]
        while rows and not any(each.finished for each in rows):
            started = monotonic()
            self._feed_prompts(rows, end)
            feeding += monotonic() - started
            self._step(rows)
            if monotonic() > end or any(each.tensors.state[COUNT] for each in silent):
                break
        return feeding

    def close(self) -> None:
        self.release_all_but(())
        self.decoder.close()
        self.encode = None

    def _compacted(self) -> list[Sequence]:
        rows = self._rows
        while None in rows:
            if (last := rows.pop()) and None in rows:
                hole = rows.index(None)
                self.decoder.move(len(rows), hole)
                rows[hole] = last
        return [each for each in rows if each]

    def _feed_prompts(self, rows: list[Sequence], end: float) -> None:
        """Short ones go in whole. A long one goes in by chunks, between the others' steps."""
        allowed = CHUNK
        for row, sequence in enumerate(rows):
            while len(sequence.unfed) > _MOST_STEPPED and (allowed > 0 or monotonic() < end):
                size = min(CHUNK, len(sequence.unfed) - 1)
                chunk, sequence.unfed = sequence.unfed[:size], sequence.unfed[size:]
                self.decoder.feed(row, chunk, sequence.position)
                sequence.position += size
                allowed -= size

    def _step(self, rows: list[Sequence]) -> None:
        side, last = self.decoder.vocabulary.side, self.decoder.vocabulary.size - 1
        choices = self.decoder.step(
            [each.unfed[0] for each in rows],
            [each.position for each in rows],
            [each.rule if len(each.unfed) == 1 else _ANY for each in rows],
            lambda row, race: noise_for(rows[row].seed, rows[row].position, race, side),
        )
        for sequence, (token, own, watched, _) in zip(rows, choices, strict=True):
            sequence.position += 1
            if len(sequence.unfed) > 1:
                sequence.unfed = sequence.unfed[1:]
            else:
                # Logits that are NaN may choose any number.
                sequence.follow(Choice(min(max(int(token), 0), last), own, watched))
