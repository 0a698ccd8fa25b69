"""/v1/responses, as a chat: its items become messages, and the reply items. Nothing is stored."""

import itertools
import secrets
import time
from typing import Annotated, Literal

import msgspec
import orjson
from msgspec import Meta, Raw, Struct

from ortserve.app.errors import Invalid
from ortserve.app.protocol.events import EVENT_STREAM, send_event
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import Json
from ortserve.app.tasks.generation.answers import Passage, TokenUsage
from ortserve.app.tasks.generation.fields import (
    LEFT_OUT,
    Alternatives,
    CalledFunction,
    ChatFields,
    ChatMessage,
    Closed,
    CommonFields,
    Function,
    NamedSchema,
    Positive,
    ResponseFormat,
    Tool,
    ToolCall,
)
from ortserve.app.tasks.generation.replies import scored_token

RESPONSES = "/v1/responses"
NEUTRAL: Json = {"background": False, "truncation": "disabled", "reasoning": {}}
_SCORES = "message.output_text.logprobs"


class ItemPart(Struct, kw_only=True):
    """As an item, it comes back from clients with the further fields of a reply."""

    type: Literal["input_text", "output_text", "text"]
    text: str


class InputItem(Struct, kw_only=True):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None


class FlatTool(Function, kw_only=True):
    type: Literal["function"]


class FlatFormat(NamedSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Closed, kw_only=True):
    format: FlatFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponseFields(CommonFields, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=4096)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    text: TextOptions | None = None
    tools: Annotated[list[FlatTool], Meta(max_length=128)] | None = None
    tool_choice: Literal["none", "auto", "required"] | FlatTool | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: Alternatives | None = None
    # Of all that it can name, a reply here has only log-probabilities.
    include: list[str] | None = None
    chat_template_kwargs: Raw = LEFT_OUT
    # The reply says that it was not stored.
    store: bool | None = None
    previous_response_id: str | None = None

    def as_chat(self) -> ChatFields:
        if self.previous_response_id:
            raise Invalid(
                "previous_response_id cannot be used, since nothing is stored; "
                "send the whole conversation as input"
            )
        form, choice = self.text.format if self.text else None, self.tool_choice
        return ChatFields(
            **{name: getattr(self, name) for name in CommonFields.__struct_fields__},
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            response_format=ResponseFormat(type=form.type, json_schema=form) if form else None,
            tools=[Tool(type="function", function=tool) for tool in self.tools or ()],
            tool_choice=Tool(type="function", function=choice)
            if isinstance(choice, FlatTool)
            else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            logprobs=_SCORES in (self.include or ()) or bool(self.top_logprobs),
            top_logprobs=self.top_logprobs,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _messages(self) -> list[ChatMessage]:
        told = self.instructions
        messages = [ChatMessage(role="system", content=told)] if told else []
        if isinstance(self.input, str):
            return [*messages, ChatMessage(role="user", content=self.input)]
        for item in self.input:
            if item.type == "message" and item.role:
                messages.append(ChatMessage(role=item.role, content=_text(item.content)))
            elif item.type == "function_call_output" and item.call_id:
                result = _text(item.output)
                messages.append(ChatMessage(role="tool", content=result, tool_call_id=item.call_id))
            elif item.type == "function_call" and item.call_id and item.name:
                if not messages or messages[-1].role != "assistant":
                    messages.append(ChatMessage(role="assistant"))
                function = CalledFunction(name=item.name, arguments=item.arguments or "{}")
                call = ToolCall(id=item.call_id, function=function)
                messages[-1].tool_calls = [*(messages[-1].tool_calls or ()), call]
            else:
                needed = {"message": "role", "function_call": "call_id and name"}
                raise Invalid(f"a {item.type} in input needs {needed.get(item.type, 'call_id')}")
        return messages


def _text(content: str | list[ItemPart] | None) -> str | None:
    return "\n".join(part.text for part in content) if isinstance(content, list) else content


class ResponseCodec:
    def __init__(self, request: Request, model: str, fields: ResponseFields) -> None:
        self._request, self._stream = request, fields.stream
        self._numbers = itertools.count()
        self._created = self._speaking = False
        self._scores: list[Json] = []
        self._id = secrets.token_hex(12)
        self._place = {"item_id": f"msg_{self._id}", "output_index": 0, "content_index": 0}
        echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata")
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            **{name: getattr(fields, name) for name in echoed},
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
            "tool_choice": _as_sent(fields.tool_choice or "auto"),
            "tools": _as_sent(fields.tools or []),
            "text": _as_sent(fields.text or {"format": {"type": "text"}}),
        }

    async def send(self, passage: Passage) -> None:
        if not self._created:
            self._created, begun = True, self._head | {"status": "in_progress", "output": []}
            await self._event("created", response=begun)
            await self._event("in_progress", response=begun)
        if not self._speaking and (passage.text or (passage.reason and not passage.calls)):
            self._speaking = True
            await self._event("output_item.added", output_index=0, item=self._message([]))
            await self._event("content_part.added", **self._place, part=_part("", []))
        scores = list(map(scored_token, passage.scores))
        self._scores += scores
        if passage.text:
            delta = {"delta": passage.text, "logprobs": scores}
            await self._event("output_text.delta", **self._place, **delta)

    async def finish(self, choices: list[Passage], usage: TokenUsage) -> Reply:
        (choice,) = choices
        status = "incomplete" if choice.reason == "length" else "completed"
        part = _part(choice.text, self._scores or list(map(scored_token, choice.scores)))
        output = [self._message([part], status)] if choice.text or not choice.calls else []
        output += [
            {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id}
            | {"name": call.function.name, "arguments": call.function.arguments}
            | {"status": "completed"}
            for call in choice.calls
        ]
        response = self._head | {"status": status, "output": output, "usage": _counts(usage)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if not self._stream:
            return Reply([orjson.dumps(response)])
        for index, item in enumerate(output):
            await self._end_item(index, item)
        await self._event(status, response=response)
        return Reply([], EVENT_STREAM)

    async def _end_item(self, index: int, item: Json) -> None:
        if item["type"] == "message":
            (part,) = item["content"]
            whole = {"text": part["text"], "logprobs": part["logprobs"]}
            await self._event("output_text.done", **self._place, **whole)
            await self._event("content_part.done", **self._place, part=part)
        else:
            place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
            begun = item | {"arguments": "", "status": "in_progress"}
            await self._event("output_item.added", output_index=index, item=begun)
            await self._event("function_call_arguments.delta", **place, delta=arguments)
            whole = {"name": item["name"], "arguments": arguments}
            await self._event("function_call_arguments.done", **place, **whole)
        await self._event("output_item.done", output_index=index, item=item)

    def _message(self, content: list[Json], status: str = "in_progress") -> Json:
        named = {"type": "message", "id": f"msg_{self._id}", "role": "assistant"}
        return named | {"status": status, "content": content}

    async def _event(self, name: str, /, **fields: object) -> None:
        kind = f"response.{name}"
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        await send_event(self._request, orjson.dumps(event), kind)


def _as_sent(value: object) -> orjson.Fragment:
    """On one line, as an event must be."""
    return orjson.Fragment(msgspec.json.encode(value).translate(None, b"\r\n"))


def _part(text: str, scores: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}


def _counts(usage: TokenUsage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached},
        "output_tokens": usage.written,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt + usage.written,
    }
