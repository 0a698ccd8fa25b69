"""Makes one model's prompts into sequences, and the tokens of those into pieces of text."""

import asyncio
import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from ortserve.app.errors import Invalid, PromptTooLong
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.generation_config import Decoding
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.footprint import COUNTED_BYTES
from ortserve.app.text.detokenizer import Detokenizer
from ortserve.app.text.opening import open_tokenizer
from ortserve.workers.ipc.grammars import Grammars
from ortserve.workers.ipc.sequence import CACHED, Sampling, SequenceTensors, new_tensors
from ortserve.workers.ipc.tensors import Tensors

# A request that states no deadline gets the default once for each so many tokens.
_TOKENS_PER_DEADLINE = 100
# No token is longer, so a longer text is refused before it is tokenised.
_LONGEST_TOKEN = 256
# What a character takes while it is tokenised, and a token in a list.
_CHARACTER_BYTES, _TOKEN_BYTES = 150, 40


@dataclasses.dataclass(frozen=True)
class WritingOrder:
    """One text to be written."""

    prompt: list[int]
    limit: int
    sampling: Sampling
    stops: Sequence[str] = ()
    # Special tokens that stay in the text, for the stops or the caller to find.
    shown: Mapping[int, str] = dataclasses.field(default_factory=dict)
    grammar: str = ""
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    # With `sampling.scored`: how many of the likeliest tokens are reported beside each.
    alternatives: int = 0
    # The text goes on from the prompt's, and so may start with a space.
    continues: bool = False
    # The text starts with this.
    echo: str | None = None


class Score(NamedTuple):
    token: bytes
    # None for a prompt's first token, which follows nothing.
    log_probability: float | None
    likeliest: list[tuple[bytes, float]]


@dataclasses.dataclass
class Piece:
    """More of the text of the order at `index`. Its last piece has a reason, and the counts."""

    index: int
    text: str = ""
    scores: list[Score] = dataclasses.field(default_factory=list)
    reason: str | None = None
    written: int = 0
    cached: int = 0


Emit: TypeAlias = Callable[[Piece], Awaitable[None]]


class Writer:
    def __init__(self, entry: ModelEntry, context: int) -> None:
        assert entry.load_spec and entry.load_spec.language_model
        self.model = model = entry.load_spec.language_model
        self.context = context
        self.saved = msgspec.convert(entry.task_options["decoding"], Decoding)
        self.tokenizer = open_tokenizer(entry)
        self.grammars = Grammars(Path(model.tokenizer).read_text("utf-8-sig"), model)
        self._split_special = "split_special_tokens" in entry.task_options["tokenizer"]

    def tokenise(self, call: Call, text: str, add_special: bool, cut: bool = False) -> list[int]:
        """It blocks. With `cut`, it leaves out what the context has no room for."""
        if len(text) > (most := _LONGEST_TOKEN * self.context) and not cut:
            raise self._too_long(f"{len(text)} characters")
        text, split = text[:most], self._split_special and add_special
        counted = len(text) * _CHARACTER_BYTES > COUNTED_BYTES
        with call.hold(len(text) * _CHARACTER_BYTES) if counted else contextlib.nullcontext():
            (encoding,) = self.tokenizer.encode(
                [text], add_special=add_special, split_special=split
            )
            length = min(len(encoding), self.context) if cut else len(encoding)
            self._check_length(length)
            if counted:
                call.hold(length * _TOKEN_BYTES)
            ids = encoding.ids
            if excess := len(ids) - length:
                # The special tokens at its end stay.
                end = max(n for n, part in enumerate(encoding.sequence_ids, 1) if part is not None)
                del ids[end - excess : end]
            return ids

    def order(
        self, prompt: list[int], decoding: Decoding, most: int | None, seed: int | None = None
    ) -> WritingOrder:
        """With no `most`, it is as long as the context allows. Raises Invalid."""
        self._check_length(len(prompt))
        self.check_tokens(prompt, "the prompt")
        before = len(self.model.opening or prompt)
        try:
            sampling = decoding.sampling(self.model.vocabulary, before)
        except ValueError as error:
            raise Invalid(str(error)) from None
        seed = secrets.randbits(63) if seed is None else seed % (1 << 63)
        limit = min(self.context if most is None else most, self.context - before)
        stop = decoding.stop_strings
        stops = [stop] if isinstance(stop, str) else stop or []
        shown = self.special_tokens(stops)
        return WritingOrder(
            prompt, limit, msgspec.structs.replace(sampling, seed=seed), stops, shown
        )

    def most_tokens(self, prompt: list[int], decoding: Decoding) -> int | None:
        return decoding.most_tokens(len(self.model.opening or prompt))

    def check_tokens(self, tokens: Sequence[int], name: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.vocabulary:
            raise Invalid(f"{name}'s token ids must be from 0 to {self.model.vocabulary - 1}")

    def special_tokens(self, texts: Sequence[str]) -> dict[int, str]:
        """Those that are spelt out in the texts."""
        encodings = self.tokenizer.encode(texts, add_special=False) if texts else ()
        return {
            token: spelt
            for text, encoding in zip(texts, encodings, strict=True)
            for token in set(encoding.ids)
            if (spelt := self._special(token)) and spelt in text
        }

    @functools.cached_property
    def spell(self) -> Callable[[int], bytes]:
        """Gives a token's bytes, which may be part of a character. The first use blocks."""
        try:
            decode = self.grammars.tokenizer.decode_bytes
            return lambda token: decode([token])
        except ValueError:
            # Its tokens are not of bytes, so each is whole text.
            words = self.tokenizer
            return lambda token: words.decode([token], skip_special=False).encode()

    async def write(
        self, call: Call, model: Model, orders: Sequence[WritingOrder], emit: Emit
    ) -> None:
        """`emit` is awaited for one piece at a time."""
        open_by = call.deadline
        call.extend(sum(len(each.prompt) + each.limit for each in orders) / _TOKENS_PER_DEADLINE)
        if len(orders) == 1:
            return await self._write(call, model, orders[0], 0, open_by, emit)
        emitting, begun = asyncio.Lock(), {id(each.prompt): asyncio.Event() for each in orders}

        async def emit_alone(piece: Piece) -> None:
            begun[id(orders[piece.index].prompt)].set()
            async with emitting:
                await emit(piece)

        async def write(index: int, order: WritingOrder) -> None:
            if index and order.prompt is orders[index - 1].prompt:
                # It then finds its prompt in the prefix cache.
                await begun[id(order.prompt)].wait()
            await self._write(call, model, order, index, open_by, emit_alone)

        await asyncio.sleep(0)
        try:
            async with asyncio.TaskGroup() as group:
                for index, order in enumerate(orders):
                    group.create_task(write(index, order))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _write(
        self, call: Call, model: Model, order: WritingOrder, index: int, open_by: float, emit: Emit
    ) -> None:
        rules, sampling = self.model.rules, order.sampling
        before = order.prompt if order.continues and not self.model.source_width else []
        text = Detokenizer(functools.partial(self._decode, order.shown), before, order.stops)
        piece, count, ended = Piece(index, order.echo or ""), 0, False
        if order.echo is not None and sampling.scored:
            piece.scores.append(Score(self.spell(order.prompt[0]), None, []))
        async with call.generate(model, self._tensors(order), sampling, open_by) as generation:
            while not ended and (tokens := await generation.more()):
                for token in tokens:
                    is_new, count = count >= sampling.given, count + 1
                    if ended := is_new and token in rules.ends:
                        break
                    if sampling.scored:
                        piece.scores.append(self._score(generation.tensors, count - 1))
                    piece.text += _unshown(text.add(token), order) if is_new else ""
                    if ended := text.stopped:
                        break
                if not ended:
                    await emit(piece)
                    piece = Piece(index)
            piece.cached = int(generation.tensors.state[CACHED])
        piece.text += _unshown(text.rest(), order)
        piece.written = count - sampling.given
        # An end that the limit forced is no end of the model's own.
        forced = piece.written == order.limit and rules.forced_last and not order.grammar
        piece.reason = "stop" if text.stopped or (ended and not forced) else "length"
        await emit(piece)

    def _tensors(self, order: WritingOrder) -> Tensors:
        model, given = self.model, order.sampling.given
        source, prompt = (order.prompt, model.opening) if model.source_width else ([], order.prompt)
        fed, size = len(prompt) - given, given + order.limit
        tensors = new_tensors(np.array(prompt[:fed]), np.array(source, np.int64), size)
        tensors["tokens"][:given] = prompt[fed:]
        return tensors | {
            "likeliest": np.zeros((size, 2, min(order.alternatives, model.vocabulary)), np.float32),
            "logit_bias": np.array(list(order.logit_bias.items()), np.float32).reshape(-1, 2),
            "grammar": np.frombuffer(order.grammar.encode(), np.uint8),
        }

    def _score(self, tensors: SequenceTensors, place: int) -> Score:
        tokens, values = tensors.likeliest[place].tolist()
        likeliest = [(self.spell(int(t)), value) for t, value in zip(tokens, values, strict=True)]
        own = float(tensors.log_probabilities[place])
        return Score(self.spell(int(tensors.tokens[place])), own, likeliest)

    def _decode(self, shown: Mapping[int, str], tokens: list[int]) -> str:
        if not shown:
            return self.tokenizer.decode(tokens)
        kept = [token for token in tokens if token in shown or not self._special(token)]
        return self.tokenizer.decode(kept, skip_special=False)

    def _special(self, token: int) -> str:
        """Its text, if it is one that a text leaves out."""
        decode = self.tokenizer.decode
        return "" if decode([token]) else decode([token], skip_special=False)

    def _check_length(self, tokens: int) -> None:
        if not tokens:
            raise Invalid("the prompt is empty")
        # A decoder needs room for one token of its own.
        if tokens + (not self.model.source_width) > self.context:
            raise self._too_long(f"{tokens} tokens")

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt is too long: it has {size}, "
            f"and the model's context is {self.context} tokens"
        )


def _unshown(text: str, order: WritingOrder) -> str:
    """Without the special tokens that were there only to be part of a stop."""
    for spelt in order.shown.values():
        if any(spelt in stop for stop in order.stops):
            text = text.replace(spelt, "")
    return text
