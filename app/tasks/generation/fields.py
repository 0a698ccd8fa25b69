"""The bodies of OpenAI's two routes. Every field is honoured, or refused by name."""

import json
import secrets
from typing import Annotated, Any, Generic, Literal, TypeVar, cast

import msgspec
from msgspec import Meta

from ortserve.app.errors import Invalid
from ortserve.app.protocol.documents import read_document
from ortserve.workers.ipc.sequence import Sampling

_Count = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
_ABSENT = msgspec.Raw(b"null")
# Clients send these unasked. With the values, beside null, that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("echo", "store", "logprobs"), (False,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    "logit_bias": ({},),
    "suffix": ("",),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class Fields(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    max_tokens: _Count | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # These cannot change an answer.
    user: str | None = None
    metadata: dict[str, str] | None = None

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def sampling(self) -> Sampling:
        seed = secrets.randbits(63) if self.seed is None else self.seed % (1 << 63)
        temperature, top_p = (1.0 if n is None else n for n in (self.temperature, self.top_p))
        return Sampling(temperature, top_p, seed)


class CompletionFields(Fields, kw_only=True):
    # A text, a list of one text, or token ids.
    prompt: str | list[str | int]


class Part(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]
    name: str | None = None
    # A client that sends an earlier reply back sends these too.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Annotated[list[Any], Meta(max_length=0)] | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class ChatFields(Fields, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=4096)]
    max_completion_tokens: _Count | None = None


Body = TypeVar("Body", bound=Fields)


class Reader(Generic[Body]):
    def __init__(self, body: type[Body]) -> None:
        neutral = [(name, msgspec.Raw, _ABSENT) for name in _NEUTRAL]
        whole = msgspec.defstruct("Body", neutral, bases=(body,), kw_only=True)
        self._decoder = msgspec.json.Decoder(whole)

    async def read(self, text: bytes | memoryview) -> Body:
        body, _ = await read_document(text, self._decoder, lift=False)
        for name, allowed in _NEUTRAL.items():
            if (raw := getattr(body, name)) is not _ABSENT and not _is_among(raw, allowed):
                raise Invalid(f"{name} is not supported, except as {json.dumps(allowed[0])}")
        return cast(Body, body)


def _is_among(raw: msgspec.Raw, allowed: tuple[object, ...]) -> bool:
    if len(raw) > 100:
        return False
    value = json.loads(str(raw, "utf-8", "replace"))
    # A `logprobs` of 0 asks for something, and false does not.
    return value is None or any(value == n and (value is False) == (n is False) for n in allowed)
