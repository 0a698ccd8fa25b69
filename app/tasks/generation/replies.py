"""The replies of OpenAI's two routes, whole and in chunks, and their schemas."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import orjson

from ortserve.app.protocol.schemas import Json, path_item, record
from ortserve.app.tasks.generation.fields import ChatFields, CompletionFields

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Replies:
    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._first = True
        id = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": id, "created": int(time.time()), "model": model}

    def whole(self, text: str, reason: str, usage: Json) -> bytes:
        content: Json = {"text": text}
        if self._chat:
            content = {"message": {"role": "assistant", "content": text}}
        return self._reply("chat.completion", [_choice(content, reason)], usage=usage)

    def chunk(self, text: str, reason: str | None = None) -> bytes:
        content: Json = {"text": text}
        if self._chat:
            content = {"delta": {"role": "assistant"} if self._first else {}}
            content["delta"] |= {"content": text} if text or self._first else {}
        self._first = False
        return self._reply("chat.completion.chunk", [_choice(content, reason)])

    def usage_chunk(self, usage: Json) -> bytes:
        return self._reply("chat.completion.chunk", [], usage=usage)

    def _reply(self, kind: str, choices: list[Json], **more: Json) -> bytes:
        kind = kind if self._chat else "text_completion"
        return orjson.dumps({**self._head, "object": kind, "choices": choices, **more})


def _choice(content: Json, reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": reason}


def openapi_paths(names: Sequence[str]) -> Json:
    string, integer = {"type": "string"}, {"type": "integer"}
    usage = record(dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), integer))
    reason = string | {"enum": ["stop", "length"]}
    message = record({"role": string, "content": string})
    examples: tuple[Json, Json] = (
        {"prompt": "Once upon a time"},
        {"messages": [{"role": "user", "content": "Hello"}]},
    )
    routes: tuple[tuple[str, str, str, type, Json], ...] = (
        (COMPLETIONS, "complete", "Continue a text", CompletionFields, {"text": string}),
        (CHAT, "chat", "Answer a conversation", ChatFields, {"message": message}),
    )
    paths = {}
    for (path, operation, summary, fields, content), example in zip(routes, examples, strict=True):
        schema = msgspec.json.schema(fields)
        request = _inlined(schema, schema.pop("$defs"))
        request["properties"]["model"]["description"] = f"One of: {', '.join(names)}"
        request["examples"] = [{"model": names[0], **example, "max_tokens": 16}]
        choices = {
            "type": "array",
            "items": record({"index": integer, **content, "finish_reason": reason}),
        }
        reply = record({"id": string, "model": string, "choices": choices, "usage": usage})
        item = path_item(operation, summary, request, reply, record({"message": string}))
        item["post"]["responses"]["200"]["content"]["text/event-stream"] = {"schema": string}
        paths[path] = item
    return paths


def _inlined(schema: Any, definitions: Json) -> Any:
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "title"}
