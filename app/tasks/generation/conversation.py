"""Turns a chat's messages and tools into the text of a prompt, and says how calls are to come."""

from __future__ import annotations

import contextlib
import hashlib
import json
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ortserve.app.errors import Invalid
from ortserve.app.protocol.schemas import Json
from ortserve.app.protocol.wording import quoted
from ortserve.app.tasks.generation.constraints import Calls
from ortserve.app.tasks.generation.fields import (
    ChatFields,
    ChatMessage,
    Function,
    Tool,
    ToolCall,
    check_free_size,
    read_free,
)
from ortserve.app.tasks.generation.tool_calls import ID_LENGTH, PLAIN

if TYPE_CHECKING:
    from ortserve.app.tasks.generation.template import ChatTemplate, Templates

_RESERVED = {"messages", "tools", "add_generation_prompt"}
_INSTRUCTION = (
    "Answer by calling one of these functions, as "
    '{"name": <its name>, "arguments": <a JSON object>}.'
)


class Conversation(NamedTuple):
    text: str
    # None where no tool may be called.
    calls: Calls | None
    # Whether a call that the model chooses to make must fit its schema too.
    strict: bool


def read_conversation(fields: ChatFields, templates: Templates) -> Conversation:
    """It blocks, and raises Invalid."""
    functions, choice = _offered(fields), fields.tool_choice
    template = templates.with_tools if functions else templates.usual
    required = choice == "required" or isinstance(choice, Tool)
    if functions and not required and (problem := template.why_no_auto):
        raise Invalid(
            f'the model\'s chat template {problem}, so tool_choice cannot be "auto", its default; '
            'set it to "required", or name a function'
        )
    described = [_described(function) for function in functions]
    messages = [_message(each, template) for each in fields.messages]
    if described and not template.knows_tools:
        # Not as a message of its own, since some templates refuse the role "system".
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in described)
        messages[0]["content"] = f"{_INSTRUCTION}\n{listed}\n\n{messages[0]['content']}"
    variables = read_free(fields.chat_template_kwargs, "chat_template_kwargs") or {}
    if reserved := _RESERVED & variables.keys():
        raise Invalid(f"chat_template_kwargs cannot set {min(reserved)}")
    if described and template.knows_tools:
        variables["tools"] = [{"type": "function", "function": each} for each in described]
    text = template.render(messages, variables)
    tools = {
        each["name"]: each["parameters"]
        for each in described
        if not isinstance(choice, Tool) or each["name"] == choice.function.name
    }
    several = fields.parallel_tool_calls is not False and not isinstance(choice, Tool)
    calls = Calls(tools, template.form, required, several) if tools else None
    return Conversation(text, calls, any(function.strict for function in functions))


def _offered(fields: ChatFields) -> list[Function]:
    functions, choice = [tool.function for tool in fields.tools or ()], fields.tool_choice
    check_free_size(sum(len(function.parameters) for function in functions), "tools")
    names = [function.name for function in functions]
    if twice := [name for name in names if names.count(name) > 1]:
        raise Invalid(f"tools has two functions named {quoted(twice[0])}")
    if isinstance(choice, Tool) and choice.function.name not in names:
        raise Invalid(f"tool_choice names {quoted(choice.function.name)}, which is not in tools")
    if choice == "required" and not functions:
        raise Invalid('tool_choice is "required", and there are no tools')
    return [] if choice == "none" else functions


def _described(function: Function) -> Json:
    parameters = read_free(function.parameters, f"the parameters of {function.name}")
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": parameters or {"type": "object", "properties": {}},
    }


def _message(message: ChatMessage, template: ChatTemplate) -> Json:
    role, text = "system" if message.role == "developer" else message.role, message.text()
    calls = message.tool_calls or []
    if role != "assistant" and (calls or message.content is None):
        raise Invalid(f"a message of the role {message.role} needs content, and has no tool_calls")
    more: Json = {"name": message.name, "reasoning_content": message.reasoning_content}
    if template.knows_calls:
        more["tool_calls"] = [_earlier_call(call, template) for call in calls]
        more["tool_call_id"] = message.tool_call_id and _id(message.tool_call_id, template)
    elif role == "tool":
        role, text = "user", f"The function returned: {text}"
    elif calls:
        written = [PLAIN.head % c.function.name + c.function.arguments + PLAIN.tail for c in calls]
        text = "\n".join(filter(None, [text, *written]))
    return {"role": role, "content": text} | {key: value for key, value in more.items() if value}


def _earlier_call(call: ToolCall, template: ChatTemplate) -> Json:
    """Templates take the arguments as an object, where OpenAI has them as text."""
    arguments = call.function.arguments or "{}"
    with contextlib.suppress(ValueError, RecursionError):
        arguments = msgspec.json.decode(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _id(call.id, template), "type": "function", "function": function}


def _id(given: str, template: ChatTemplate) -> str:
    """A conversation may have begun on another server, with ids that Mistral's templates refuse."""
    if template.form.opener != "[TOOL_CALLS]" or len(given) == ID_LENGTH:
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]
