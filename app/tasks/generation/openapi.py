"""The schemas of the routes that generate text."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ortserve.app.protocol.schemas import INTEGER, OBJECT, STRING, Json, list_of, path_item, record
from ortserve.app.tasks.generation.fields import ChatFields, CompletionFields
from ortserve.app.tasks.generation.replies import CHAT, COMPLETIONS
from ortserve.app.tasks.generation.responses import RESPONSES, ResponseFields


def openai_paths(names: Sequence[str]) -> Json:
    call = record({"id": STRING, "function": record({"name": STRING, "arguments": STRING})})
    content = {"type": ["string", "null"]}
    message = record({"role": STRING, "content": content}, tool_calls=list_of(call))
    usage = record(dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), INTEGER))
    response = {"status": STRING, "output": list_of(OBJECT), "usage": usage}
    hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
    routes: dict[str, tuple[str, str, type, Json, Json]] = {
        COMPLETIONS: (
            *("complete", "Continue a text", CompletionFields, _choices({"text": STRING})),
            {"prompt": "Once upon a time", "max_tokens": 16},
        ),
        CHAT: ("chat", "Answer a conversation", ChatFields, _choices({"message": message}), hello),
        RESPONSES: (
            *("respond", "Answer a conversation, in items", ResponseFields, response),
            {"input": "Hello", "max_output_tokens": 16},
        ),
    }
    paths = {}
    for path, (operation, summary, fields, reply, example) in routes.items():
        schema = msgspec.json.schema(fields)
        request = _inlined(schema, schema.pop("$defs"))
        request["properties"]["model"]["description"] = f"One of: {', '.join(names)}"
        request["examples"] = [{"model": names[0], **example}]
        whole = record({"id": STRING, "model": STRING, **reply})
        item = paths[path] = path_item(
            operation, summary, request, whole, record({"message": STRING})
        )
        item["post"]["responses"]["200"]["content"]["text/event-stream"] = {"schema": STRING}
    return paths


def _choices(content: Json) -> Json:
    usage = record(dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), INTEGER))
    reason = STRING | {"enum": ["stop", "length", "tool_calls"]}
    choice = record({"index": INTEGER, **content, "finish_reason": reason})
    return {"choices": list_of(choice), "usage": usage}


def _inlined(schema: Any, definitions: Json) -> Any:
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    return {key: _inlined(value, definitions) for key, value in schema.items() if key != "title"}
