"""The bodies of OpenAI's routes. A field is honoured, changes nothing, or is refused by name."""

import json
from typing import Annotated, Any, Generic, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Raw, Struct

from ortserve.app.errors import Invalid, PromptTooLong
from ortserve.app.formats.generation_config import Count, Factor, NGram, Penalty, Share, Stops
from ortserve.app.protocol.documents import STRINGS, Misshapen, explain, read_document
from ortserve.app.protocol.schemas import Json
from ortserve.workers.ipc.sequence import MOST_LIKELIEST

# Of one request: its prompts times `n`.
MOST_CHOICES = 128
# No context holds a longer body, and parsing one would hold up other requests.
MOST_BODY_BYTES = 4 << 20
# Of all a request's schemas, and of its template's variables.
MOST_FREE_BYTES = 256 << 10
ABSENT = Raw(b"null")
# By a factory, since a JSON Schema cannot be made with a Raw for a default.
LEFT_OUT: Any = msgspec.field(default_factory=lambda: ABSENT)

Positive = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MOST_LIKELIEST)]
ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:-]+(?!\n)$", max_length=128)]
_Bias = dict[int, Annotated[float, Meta(ge=-100, le=100)]]
_Empty = Annotated[list[None], Meta(max_length=0)]
_ANY_FIELDS = msgspec.json.Decoder(Annotated[dict[str, Raw], Meta(max_length=256)])


class Closed(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class StreamOptions(Closed, kw_only=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class NamedSchema(Closed, kw_only=True):
    schema: Raw = LEFT_OUT
    name: str | None = None
    description: str | None = None
    # A schema is always enforced.
    strict: bool | None = None


class ResponseFormat(Closed, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class CommonFields(Closed, kw_only=True):
    """Those that all three routes have."""

    model: str | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Factor | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    no_repeat_ngram_size: NGram | None = None
    min_new_tokens: Count | None = msgspec.field(default=None, name="min_tokens")
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # These cannot change an answer.
    user: str | None = None
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None


class Fields(CommonFields, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    stop_strings: Stops | None = msgspec.field(default=None, name="stop")
    logit_bias: Annotated[_Bias, Meta(max_length=4096)] | None = None
    response_format: ResponseFormat | None = None


class CompletionFields(Fields, kw_only=True):
    # A text or its token ids, or a list of either.
    prompt: str | list[str | int | Annotated[list[int], Meta(min_length=1)]]
    # It may be 0 with `echo`.
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    echo: bool | None = None
    logprobs: Alternatives | bool | None = None


class Function(Closed, kw_only=True):
    name: ToolName
    description: str | None = None
    parameters: Raw = LEFT_OUT
    strict: bool | None = None


class Tool(Closed, kw_only=True):
    type: Literal["function"]
    function: Function


class CalledFunction(Struct, kw_only=True):
    """Clients send a call back with fields of their own, such as its parsed arguments."""

    name: str
    arguments: str = "{}"


class ToolCall(Struct, kw_only=True):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(Closed, kw_only=True):
    type: Literal["text"]
    text: str


class ChatMessage(Closed, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    # A client that sends an earlier reply back sends these too.
    parsed: Raw = LEFT_OUT
    provider_specific_fields: Raw = LEFT_OUT
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: _Empty | None = None

    def text(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "\n".join(part.text for part in content)


class ChatFields(Fields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=4096)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Meta(max_length=128)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Raw = LEFT_OUT


# Clients send these unasked. Each passes with the one value, beside null, that asks for nothing.
NEUTRAL: Json = {
    "best_of": 1,
    "top_logprobs": 0,
    "suffix": "",
    "modalities": ["text"],
    **dict.fromkeys(("echo", "store"), False),
    **{key: [] for key in ("tools", "functions")},
    **dict.fromkeys(("tool_choice", "function_call", "reasoning_effort"), "none"),
}
Body = TypeVar("Body", bound=CommonFields)


class OpenAiBodyReader(Generic[Body]):
    def __init__(self, body: type[Body], neutral: Json = NEUTRAL) -> None:
        self._neutral = {k: v for k, v in neutral.items() if k not in body.__struct_fields__}
        more = [(name, Raw, ABSENT) for name in self._neutral]
        whole = msgspec.defstruct("Body", more, bases=(body,), kw_only=True)
        self._decoder = msgspec.json.Decoder(whole)

    async def read(self, text: bytes | memoryview) -> Body:
        if len(text) > MOST_BODY_BYTES:
            raise PromptTooLong(
                f"the prompt is too long: the body has {len(text)} bytes, "
                f"and may have {MOST_BODY_BYTES}"
            )
        try:
            body, _ = await read_document(text, self._decoder, STRINGS, lift=False)
        except Misshapen as error:
            if "unknown field" not in str(error):
                raise
            # Any field that is null asks for nothing, also one that is newer than this server.
            fields, _ = await read_document(text, _ANY_FIELDS, lift=False)
            stated = msgspec.json.encode({k: v for k, v in fields.items() if v != ABSENT})
            body, _ = await read_document(stated, self._decoder, lift=False)
        for name, allowed in self._neutral.items():
            raw = getattr(body, name)
            if raw != ABSENT and (len(raw) > 100 or read_free(raw, name, Any) != allowed):
                raise Invalid(f"{name} is not supported, except as {json.dumps(allowed)}")
        return cast(Body, body)


def read_free(raw: Raw, name: str, kind: Any = Json | None) -> Any:
    """A field that may hold any JSON, and so is parsed only once its size is known."""
    check_free_size(len(raw), name)
    try:
        return msgspec.json.decode(raw, type=kind)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{name}: {explain(error, raw)}") from None


def check_free_size(size: int, name: str) -> None:
    if size > MOST_FREE_BYTES:
        raise Invalid(f"{name} may have {MOST_FREE_BYTES} bytes, and has {size}")
