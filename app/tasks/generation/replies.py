"""The replies of /v1/completions and /v1/chat/completions, whole and in chunks."""

import secrets
import time
from collections import Counter

import msgspec
import orjson

from ortserve.app.protocol.events import end_events, send_event
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import Json
from ortserve.app.tasks.generation.answers import Passage, TokenUsage
from ortserve.app.tasks.generation.fields import Fields
from ortserve.app.tasks.generation.writer import Score

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class CompletionCodec:
    _prefix, _whole, _chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: Request, model: str, fields: Fields, scored: bool) -> None:
        self._request, self._fields, self._scored = request, fields, scored
        id = f"{self._prefix}-{secrets.token_hex(12)}"
        self._head = {"id": id, "created": int(time.time()), "model": model}
        # By choice: the characters of the tokens that were scored, and whether any chunk was sent.
        self._offsets = Counter[int]()
        self._begun: set[int] = set()

    async def send(self, passage: Passage) -> None:
        await send_event(self._request, self._encoded(self._chunk, [passage]))
        self._begun.add(passage.index)

    async def finish(self, choices: list[Passage], usage: TokenUsage) -> Reply:
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.written,
            "total_tokens": usage.prompt + usage.written,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }
        if not self._fields.stream:
            return Reply([self._encoded(self._whole, choices, usage=counts)])
        if (options := self._fields.stream_options) and options.include_usage:
            await send_event(self._request, self._encoded(self._chunk, [], usage=counts))
        return await end_events(self._request)

    def _encoded(self, kind: str, passages: list[Passage], **more: Json) -> bytes:
        choices = [
            {
                "index": passage.index,
                **self._content(passage),
                "logprobs": self._log_probabilities(passage) if self._scored else None,
                "finish_reason": passage.reason,
            }
            for passage in passages
        ]
        return orjson.dumps({**self._head, "object": kind, "choices": choices, **more})

    def _content(self, passage: Passage) -> Json:
        return {"text": passage.text}

    def _log_probabilities(self, passage: Passage) -> Json:
        scores, offsets = passage.scores, []
        for score in scores:
            offsets.append(self._offsets[passage.index])
            # Every byte starts a character, but those that go on with one.
            self._offsets[passage.index] += sum(byte >> 6 != 2 for byte in score.token)
        return {
            "tokens": [_spelt(score.token) for score in scores],
            "token_logprobs": [score.log_probability for score in scores],
            "top_logprobs": [
                None if own is None else {_spelt(t): p for t, p in [*likeliest, (token, own)]}
                for token, own, likeliest in scores
            ],
            "text_offset": offsets,
        }


class ChatCodec(CompletionCodec):
    _prefix, _whole, _chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, passage: Passage) -> Json:
        calls: list[Json] = msgspec.to_builtins(passage.calls)
        first = passage.index not in self._begun
        message: Json = {"role": "assistant"} if first else {}
        if passage.text or first:
            message["content"] = passage.text or (None if calls else "")
        if not self._fields.stream:
            return {"message": message | ({"tool_calls": calls} if calls else {})}
        numbered = [{"index": index, **call} for index, call in enumerate(calls)]
        return {"delta": message | ({"tool_calls": numbered} if calls else {})}

    def _log_probabilities(self, passage: Passage) -> Json:
        return {"content": list(map(scored_token, passage.scores)), "refusal": None}


def scored_token(score: Score) -> Json:
    def entry(token: bytes, log_probability: float | None) -> Json:
        return {"token": _spelt(token), "logprob": log_probability, "bytes": list(token)}

    likeliest = [entry(*each) for each in score.likeliest]
    return entry(score.token, score.log_probability) | {"top_logprobs": likeliest}


def _spelt(token: bytes) -> str:
    return token.decode(errors="backslashreplace")
