"""Opens, steps and releases the sequences of one model, in the first rows of its KV cache."""

from collections.abc import Callable, Collection, Sequence
from collections.abc import Generator as Coroutine
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

from ortserve.workers.ipc.sequence import (
    CACHED,
    COUNT,
    FAULT,
    NOT_FINITE,
    Sampling,
    SequenceTensors,
)
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.buffers import CHUNK
from ortserve.workers.runners.generation.decoder import Decoder
from ortserve.workers.runners.generation.prefix_cache import (
    LEAST_TOKENS,
    PrefixCache,
    packed,
    shared_length,
)
from ortserve.workers.runners.generation.sampler import NO_EDITS, Edits
from ortserve.workers.runners.generation.sampler_graph import Choice, SamplingRule, noise_for

# This few tokens go in faster by the decode steps of all rows than by a prefill of their own.
_MOST_STEPPED = 3
_ANY = SamplingRule()


class Feed(NamedTuple):
    """Tokens for a row's KV cache, and how to choose the one after them."""

    tokens: list[int]
    rule: SamplingRule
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
    # None keeps it out of the prefix cache.
    tenant: bytes | None
    # All that it has been or is about to be fed. Its slot may be gone when this is needed.
    history: list[int] = field(default_factory=list)
    position: int = 0
    unfed: list[int] = field(default_factory=list)
    rule: SamplingRule = _ANY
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
            self.history[self.position :] = self.unfed

    def fed(self) -> bytes:
        return packed(self.history[: self.position])


class Generator:
    def __init__(
        self,
        decoder: Decoder,
        encode: Callable[[Array], Any] | None,
        script: Callable[[SequenceTensors, Sampling], Script],
    ) -> None:
        self.decoder = decoder
        self.encode = encode
        # The encoder's rows are proved to be independent, and it runs on a CPU.
        self.merges_sources = False
        self._script = script
        self.sequences: dict[int, OpenSequence] = {}
        # None where one has left.
        self._rows: list[OpenSequence | None] = []
        self._prefixes = PrefixCache(decoder)

    def release_all_but(self, keys: Collection[int]) -> None:
        for row, sequence in enumerate(self._rows):
            if sequence and sequence.key not in keys:
                self._vacate(row, sequence)
        self.sequences = {key: each for key, each in self.sequences.items() if key in keys}

    def discard_all(self) -> None:
        """Nothing is saved, since after a failure no row can be trusted."""
        self.sequences, self._rows = {}, []

    def open_all(self, joining: Sequence[tuple[int, SequenceTensors, Sampling]]) -> None:
        encoder = self.decoder.encoder if self.merges_sources else None
        encoded = encoder.together([each[1].source for each in joining]) if encoder else {}
        for place, each in enumerate(joining):
            self.open(*each, encoded.get(place))

    def open(
        self, key: int, tensors: SequenceTensors, sampling: Sampling, encoded: Any = None
    ) -> None:
        """It goes on from the tokens that it has. `encoded` spares the encoder's run."""
        script = self._script(tensors, sampling)
        sequence = OpenSequence(key, tensors, sampling.seed, script, sampling.tenant)
        if len(self.sequences) >= self.decoder.rows:
            raise OverflowError("the KV cache has no free row")
        sequence.follow(None)
        if self._tokens_held() + len(sequence.history) <= self.decoder.capacity:
            self._seat(sequence, encoded)
        self.sequences[key] = sequence

    def advance(self, seconds: float) -> float:
        """Steps until the time is up, or a sequence has finished or has its first token.

        Returns the time that went to prefill.
        """
        rows, end, prefilling = self._fitted(), monotonic() + seconds, 0.0
        silent = [each for each in rows if not each.tensors.state[COUNT]]
        while rows and not any(each.finished for each in rows):
            started = monotonic()
            self.decoder.make_room([len(each.history) for each in rows])
            answered = self._prefill(rows, end)
            prefilling += monotonic() - started
            if len(answered) < len(rows):
                self._decode_step(rows, idle=answered)
            if monotonic() > end or any(each.tensors.state[COUNT] for each in silent):
                break
            if self._tokens_held() > self.decoder.capacity:
                break
        return prefilling

    def close(self) -> None:
        self.discard_all()
        self._prefixes.close()
        self.decoder.close()
        self.encode = None

    def _tokens_held(self) -> int:
        return sum(len(each.history) for each in self._rows if each)

    def _fitted(self) -> list[OpenSequence]:
        """The sequences to step. When they outgrow the KV cache, the latest wait for room."""
        room, fitting = self.decoder.capacity, list[OpenSequence]()
        if sum(map(bool, self._rows)) == len(self.sequences) and self._tokens_held() <= room:
            return self._compacted()
        for sequence in self.sequences.values():
            if len(sequence.history) <= room or not fitting:
                fitting.append(sequence)
                room -= len(sequence.history)
        for row, held in enumerate(self._rows):
            if held and held not in fitting:
                self._vacate(row, held)
                held.position, held.unfed = 0, held.history.copy()
        for sequence in fitting:
            if sequence not in self._rows:
                self._seat(sequence)
        return self._compacted()

    def _seat(self, sequence: OpenSequence, encoded: Any = None) -> None:
        if None not in self._rows:
            self._rows.append(None)
        row = self._rows.index(None)
        if self.encode and encoded is None:
            encoded = self.encode(sequence.tensors.source)
        self.decoder.open(row, encoded)
        if sequence.tenant is not None and len(sequence.unfed) > LEAST_TOKENS:
            self._restore(row, sequence, sequence.tenant)
        self._rows[row] = sequence

    def _vacate(self, row: int, sequence: OpenSequence) -> None:
        self._rows[row] = None
        if sequence.tenant is not None:
            self._prefixes.save(row, sequence.tenant, sequence.fed())

    def _restore(self, row: int, sequence: OpenSequence, tenant: bytes) -> None:
        """The last token is always fed, since its logits are needed."""
        wanted = packed(sequence.unfed[:-1])
        saved = self._prefixes.longest(tenant, wanted)
        beyond = slice(saved, saved + LEAST_TOKENS)
        # A sequence that is still running may hold more of it.
        running = [
            (shared_length(wanted, other.fed()), place, other)
            for place, other in enumerate(self._rows)
            if other and other.tenant == tenant and other.history[beyond] == sequence.unfed[beyond]
        ]
        if running and (best := max(running))[0] >= beyond.stop:
            self._prefixes.save(best[1], tenant, best[2].fed())
        sequence.position = self._prefixes.restore(row, tenant, wanted)
        sequence.unfed = sequence.unfed[sequence.position :]
        if not sequence.tensors.state[COUNT]:
            sequence.tensors.state[CACHED] = sequence.position

    def _compacted(self) -> list[OpenSequence]:
        rows = self._rows
        while None in rows:
            if (last := rows.pop()) and None in rows:
                hole = rows.index(None)
                self.decoder.move(len(rows), hole)
                rows[hole] = last
        return [each for each in rows if each]

    def _prefill(self, rows: list[OpenSequence], end: float) -> list[OpenSequence]:
        """A short prompt goes in whole, and a long one by chunks, between the others' steps.

        On a CPU its last chunk also gives the next token. Returns the sequences that got one.
        """
        allowed, answered = CHUNK, []
        for row, sequence in enumerate(rows):
            while len(sequence.unfed) > _MOST_STEPPED and (allowed > 0 or monotonic() < end):
                # A GPU's logits are held to the CPU's only for its decode steps.
                size = min(CHUNK, len(sequence.unfed) - self.decoder.bucketed)
                self.decoder.feed(row, sequence.unfed[:size], sequence.position)
                allowed -= size
                if size == len(sequence.unfed):
                    self._choose_after_feed(sequence)
                    answered.append(sequence)
                    break
                sequence.position, sequence.unfed = sequence.position + size, sequence.unfed[size:]
        return answered

    def _choose_after_feed(self, sequence: OpenSequence) -> None:
        sequence.position += len(sequence.unfed) - 1
        sequence.unfed = sequence.unfed[-1:]
        noise = partial(self._noise, [sequence])
        (choice,) = self.decoder.choose([sequence.rule], noise, [sequence.edits])
        self._take(sequence, choice, 0)

    def _decode_step(self, rows: list[OpenSequence], idle: list[OpenSequence]) -> None:
        """What it writes for an idle row lies past the row's tokens, and is written again."""
        last = self.decoder.layout.context - 1
        choosing = [len(each.unfed) == 1 and each not in idle for each in rows]
        choices = self.decoder.step(
            [each.unfed[0] for each in rows],
            [min(each.position, last) for each in rows],
            [each.rule if chooses else _ANY for each, chooses in zip(rows, choosing, strict=True)],
            partial(self._noise, rows),
            [each.edits if c else NO_EDITS for each, c in zip(rows, choosing, strict=True)],
        )
        for row, sequence in enumerate(rows):
            if sequence not in idle:
                self._take(sequence, choices[row], row)

    def _noise(self, rows: list[OpenSequence], row: int, race: int) -> Array:
        return noise_for(rows[row].seed, rows[row].position, race, self.decoder.vocabulary.side)

    def _take(self, sequence: OpenSequence, choice: list[float], row: int) -> None:
        """Its first unfed token has gone in, and this is what the sampler's row chose after it."""
        token, own, watched, checksum, _ = choice
        sequence.position += 1
        if not isfinite(checksum):
            sequence.tensors.state[FAULT], sequence.finished = NOT_FINITE, True
            sequence.tenant = None
        elif len(sequence.unfed) > 1:
            sequence.unfed = sequence.unfed[1:]
        else:
            if sequence.rule.scored:
                kept = sequence.tensors.likeliest[int(sequence.tensors.state[COUNT])]
                kept[:] = self.decoder.sampler.likeliest[row, :, : kept.shape[1]]
            sequence.follow(Choice(int(token), own, watched))
