"""The forms in which chat models write calls of tools, and the reader of them all."""

import json
import re
import secrets
import string
from collections.abc import Collection
from typing import Any, NamedTuple

from ortserve.app.tasks.generation.fields import CalledFunction, ToolCall
from ortserve.app.text.detokenizer import start_of_unfinished


class CallForm(NamedTuple):
    """Calls are `opener`, `start`, then `head`, arguments and `tail` for each, and `end`."""

    opener: str = ""
    start: str = ""
    # It has a place for the name.
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    # None where there can be only one.
    between: str | None = None
    end: str = ""


PLAIN = CallForm()
_HERMES = CallForm("<tool_call>", "\n", tail="}\n</tool_call>", between="\n<tool_call>\n")
_LLAMA = CallForm(head='{"name": "%s", "parameters": ')
_MISTRAL = CallForm("[TOOL_CALLS]", "[", between=", ", end="]")
_LATER_MISTRAL = CallForm("[TOOL_CALLS]", head="%s[ARGS]", tail="", between="[TOOL_CALLS]")
# By a word that only templates of that form hold. The first that is found decides.
_FORMS = {
    "[ARGS]": _LATER_MISTRAL,
    "[TOOL_CALLS]": _MISTRAL,
    "<tool_call>": _HERMES,
    '"parameters": ': _LLAMA,
}
_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
# Each may be a special token, which would otherwise be left out of the text.
MARKERS = (*_OPENERS, "</tool_call>", "[ARGS]", "[CALL_ID]")
_FILLING = re.compile("(?:[\\s;]|{})*".format("|".join(map(re.escape, MARKERS[:4]))))
_NAME_FIRST = re.compile(r"([\w.:-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_ID_CHARACTERS = string.ascii_letters + string.digits
# Mistral's templates refuse any other length.
ID_LENGTH = 9


def form_of(template: str) -> CallForm:
    return next((form for word, form in _FORMS.items() if word in template), PLAIN)


class CallReader:
    """Passes a reply's text on until calls begin, and reads those once it has ended."""

    def __init__(self, names: Collection[str], form: CallForm, several: bool) -> None:
        self._names, self._several = names, several
        # A reply that starts as JSON does may then be a call.
        self._may_be_bare = not form.opener
        self._held = ""
        self._calling = self._spoken = False

    def add(self, text: str) -> str:
        self._held += text
        if self._calling or not (self._spoken or self._held.strip()):
            return ""
        held = self._held
        starts = [place for opener in _OPENERS if (place := held.find(opener)) >= 0]
        starts += [0] * (self._may_be_bare and not self._spoken and held.lstrip().startswith("{"))
        self._calling = bool(starts)
        end = min(starts) if starts else start_of_unfinished(held, _OPENERS)
        if not (self._spoken or held[:end].strip()):
            return ""
        self._spoken, self._held = True, held[end:]
        return held[:end]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The calls that are whole, and whatever else was held back."""
        text, place, calls = self._held, 0, list[CalledFunction]()
        while self._calling and (found := self._next(text, place)):
            calls += found[0]
            place = found[1]
        rest = text[_filled(text, place) :] if calls else text
        made = [ToolCall(id=_new_id(), function=call) for call in calls]
        return rest, made if self._several else made[:1]

    def _next(self, text: str, place: int) -> tuple[list[CalledFunction], int] | None:
        start = _filled(text, place)
        named = _NAME_FIRST.match(text, start)
        try:
            value, end = json.JSONDecoder().raw_decode(text, named.end() if named else start)
            value = {"name": named[1], "arguments": value} if named else value
            calls = [_call(each) for each in (value if isinstance(value, list) else [value])]
        except (ValueError, RecursionError):
            return None
        announced = any(opener in text[:start] for opener in _OPENERS)
        return (calls, end) if announced or all(c.name in self._names for c in calls) else None


def _filled(text: str, place: int) -> int:
    found = _FILLING.match(text, place)
    return found.end() if found else place


def _call(value: Any) -> CalledFunction:
    """Raises ValueError."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Half of a surrogate pair could not be sent.
    (value["name"] + written).encode()
    return CalledFunction(name=value["name"], arguments=written)


def _new_id() -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(ID_LENGTH))
