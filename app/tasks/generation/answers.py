"""What OpenAI's routes share: a body becomes orders, and their pieces go to the route's codec."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec

from ortserve.app.errors import Invalid
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.tasks.generation.constraints import Calls, answer_schema, grammar_for
from ortserve.app.tasks.generation.conversation import read_conversation
from ortserve.app.tasks.generation.fields import (
    MOST_CHOICES,
    ChatFields,
    CompletionFields,
    Fields,
    ToolCall,
)
from ortserve.app.tasks.generation.tool_calls import MARKERS, CallReader
from ortserve.app.tasks.generation.writer import Piece, Score, Writer, WritingOrder

if TYPE_CHECKING:
    from ortserve.app.tasks.generation.template import Templates

# As OpenAI's.
_COMPLETION_TOKENS = 16
# One token with its log-probability, from here until it is encoded.
_SCORE_BYTES = 800
_STRETCH = 256 << 10


class Assignment(NamedTuple):
    # The `n` orders of each prompt follow one another.
    orders: list[WritingOrder]
    calls: Calls | None = None


@dataclass
class Passage:
    """A choice of a reply, or the part of one that an event carries."""

    index: int
    text: str = ""
    scores: list[Score] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    reason: str | None = None


class TokenUsage(NamedTuple):
    prompt: int
    cached: int
    written: int


class ReplyCodec(Protocol):
    async def send(self, passage: Passage) -> None:
        """Only in a stream."""

    async def finish(self, choices: list[Passage], usage: TokenUsage) -> Reply:
        """In a stream, the choices have no scores."""


def assign_completion(request: Request, writer: Writer, fields: CompletionFields) -> Assignment:
    """It blocks, and raises Invalid."""
    prompts, scored = _prompts(fields), fields.logprobs is not None and fields.logprobs is not False
    if fields.max_tokens == 0 and not fields.echo:
        raise Invalid("max_tokens must be 1 or more, unless echo is set")
    if fields.echo and scored and writer.model.source_width:
        raise Invalid("echo with logprobs needs a decoder: an encoder does not score its prompt")
    if len(prompts) * (n := _choices(writer, fields)) > MOST_CHOICES:
        raise Invalid(f"{len(prompts)} prompts with an n of {n} are over {MOST_CHOICES} choices")
    schema, orders = answer_schema(fields.response_format), []
    grammar = grammar_for(writer.grammars, schema, tenant=_tenant(request))
    for prompt in prompts:
        ids = writer.tokenise(request.call, prompt, True) if isinstance(prompt, str) else prompt
        most = fields.max_tokens
        if most is None:
            most = writer.most_tokens(ids, writer.saved) or _COMPLETION_TOKENS
        alternatives = int(fields.logprobs or 0) if scored else None
        for order in _orders(request, writer, fields, ids, most, alternatives):
            echo, sampling = None, order.sampling
            if fields.echo:
                echo = prompt if isinstance(prompt, str) else writer.tokenizer.decode(ids)
                sampling = msgspec.structs.replace(sampling, given=(len(ids) - 1) * scored)

            orders.append(
                replace(order, sampling=sampling, continues=True, grammar=grammar, echo=echo)
            )
    return Assignment(orders)


def assign_chat(
    request: Request, writer: Writer, templates: Templates, fields: ChatFields
) -> Assignment:
    """It blocks, and raises Invalid."""
    if fields.top_logprobs and not fields.logprobs:
        raise Invalid("top_logprobs needs logprobs to be true")
    text, calls, strict = read_conversation(fields, templates)
    prompt = writer.tokenise(request.call, text, add_special=False)
    schema = answer_schema(fields.response_format)
    constrained = calls and (calls.required or strict or schema is not None)
    grammar = grammar_for(writer.grammars, schema, calls if constrained else None, _tenant(request))
    stated = filter(None, (fields.max_tokens, fields.max_completion_tokens))
    most = min(stated, default=writer.most_tokens(prompt, writer.saved))
    alternatives = (fields.top_logprobs or 0) if fields.logprobs else None
    orders = _orders(request, writer, fields, prompt, most, alternatives, MARKERS * bool(calls))
    return Assignment([replace(order, grammar=grammar) for order in orders], calls)


def _prompts(fields: CompletionFields) -> Sequence[str | list[int]]:
    prompt = fields.prompt
    if isinstance(prompt, str):
        return [prompt]
    if ids := [each for each in prompt if isinstance(each, int)]:
        if len(ids) < len(prompt):
            raise Invalid("prompt must be a text, its token ids, or a list of either")
        return [ids]
    return [each for each in prompt if not isinstance(each, int)] or [[]]


def _choices(writer: Writer, fields: Fields) -> int:
    return fields.n or min(writer.saved.num_return_sequences or 1, MOST_CHOICES)


def _tenant(request: Request) -> bytes:
    """No cache is shared between API keys, since its timing shows what others have sent."""
    key = request.headers.get(b"authorization", b"").strip().partition(b" ")[2].strip()
    return hashlib.blake2b(key, digest_size=16).digest()


def _orders(
    request: Request,
    writer: Writer,
    fields: Fields,
    prompt: list[int],
    most: int | None,
    alternatives: int | None,
    markers: Sequence[str] = (),
) -> list[WritingOrder]:
    """The `n` of one prompt."""
    order = writer.order(prompt, writer.saved.under(fields), most, fields.seed)
    writer.check_tokens(list(fields.logit_bias or ()), "logit_bias")
    order = replace(
        order,
        shown={**order.shown, **writer.special_tokens(markers)},
        logit_bias=fields.logit_bias or {},
        alternatives=alternatives or 0,
    )
    if scored := alternatives is not None:
        writer.spell(0)
    first = msgspec.structs.replace(order.sampling, scored=scored, tenant=_tenant(request))
    return [
        replace(order, sampling=msgspec.structs.replace(first, seed=seed))
        for seed in range(first.seed, first.seed + _choices(writer, fields))
    ]


async def answer(
    call: Call, model: Model, writer: Writer, assigned: Assignment, codec: ReplyCodec, stream: bool
) -> Reply:
    orders, calls = assigned
    choices = [Passage(index) for index in range(len(orders))]
    readers = [CallReader(calls.tools, calls.form, calls.several) for _ in orders] if calls else []
    ends: dict[int, Piece] = {}
    hold_scores = _score_counter(call)

    async def emit(piece: Piece) -> None:
        passage, choice = _passage(piece, readers), choices[piece.index]
        if piece.reason:
            ends[piece.index] = piece
        choice.text += passage.text
        choice.calls, choice.reason = passage.calls, passage.reason
        if not stream:
            hold_scores(passage.scores)
            choice.scores += passage.scores
        elif passage.text or passage.scores or passage.reason:
            await codec.send(passage)

    await writer.write(call, model, orders, emit)
    # The choices of one prompt count it once.
    firsts = {id(order.prompt): index for index, order in reversed(list(enumerate(orders)))}
    usage = TokenUsage(
        prompt=sum(len(orders[index].prompt) for index in firsts.values()),
        cached=sum(ends[index].cached for index in firsts.values()),
        written=sum(piece.written for piece in ends.values()),
    )
    return await codec.finish(choices, usage)


def _passage(piece: Piece, readers: list[CallReader]) -> Passage:
    passage = Passage(piece.index, piece.text, piece.scores, reason=piece.reason)
    if readers:
        passage.text = readers[piece.index].add(piece.text)
        if piece.reason:
            rest, passage.calls = readers[piece.index].finish()
            passage.text += rest
        if passage.calls and piece.reason == "stop":
            passage.reason = "tool_calls"
    return passage


def _score_counter(call: Call) -> Callable[[list[Score]], None]:
    """Holds memory for scores as they come, a stretch at a time."""
    room = 0

    def count(scores: list[Score]) -> None:
        nonlocal room
        room -= _SCORE_BYTES * sum(1 + len(score.likeliest) for score in scores)
        if room < 0:
            call.hold(_STRETCH - room)
            room = _STRETCH

    return count
