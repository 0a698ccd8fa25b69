"""Turns a request's schemas and tools into a grammar for llguidance, and judges it."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ortserve.app.errors import Invalid
from ortserve.app.protocol.schemas import Json
from ortserve.app.protocol.wording import clip
from ortserve.app.tasks.generation.fields import ResponseFormat, read_free
from ortserve.app.tasks.generation.tool_calls import MARKERS, CallForm
from ortserve.workers.ipc.grammars import Grammars

# A worker compiles it again, between the decode steps of others.
_MOST_SECONDS = 1.0
# Where any amount of white space is allowed, a small model may write nothing else.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The lexer never backs up, so a call is cut where the JSON of an answer would be.
_LEXEMES = re.compile("|".join([*map(re.escape, MARKERS), r'"[^"]*"|[:,] |[\w.:-]+|(?s:.)']))
_CLOSABLE = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
# llguidance's other messages name the keyword themselves.
_KEYWORDS = {"regex": "pattern", "Pointer": "$ref", "Failed to generate": "minimum or maximum"}
_SUBSCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# Typed languages give a field the whole range of int64 or double, which llguidance refuses.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MOST_EXACT = 2**53 - 1
# llguidance allows the year 0, a 29 February in any year, and a 61st second. Parsers do not.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = (
    r"^\d{0,3}[1-9]\d*-",
    rf"^(\d{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)",
)
_DATE_PATTERNS = {"date": _DAY, "time": ("^.{6}[0-5]",), "date-time": (*_DAY, "^.{17}[0-5]")}


class Calls(NamedTuple):
    # The parameters of each tool that may be called, by its name.
    tools: Mapping[str, Json]
    form: CallForm
    required: bool
    several: bool


def answer_schema(asked: ResponseFormat | None) -> Json | None:
    if asked is None or asked.type == "text":
        return None
    if asked.type == "json_object":
        return {"type": "object"}
    name = "response_format.json_schema.schema"
    if not asked.json_schema or (schema := read_free(asked.json_schema.schema, name)) is None:
        raise Invalid(f"{name} is missing")
    return dict(schema)


def grammar_for(
    grammars: Grammars, answer: Json | None, calls: Calls | None = None, tenant: bytes = b""
) -> str:
    """Empty where the text is free. It blocks, and raises Invalid."""
    if answer is None and calls is None:
        return ""
    try:
        rules = _call_rules(grammars, calls, answer is not None) if calls else ["start: answer"]
        rules += [] if answer is None else [f"answer: {_json(answer)}"]
        # Compiled grammars are kept by their text, so this comment keeps tenants apart.
        rules.append(f"// {tenant.hex()}")
        grammars.check(grammar := "\n".join(rules), _MOST_SECONDS)
    except (ValueError, RecursionError) as error:
        # The rest quotes the grammar.
        reason = re.split(r"\n *\d+ \|", str(error))[0].rpartition("JSON schema: ")[2]
        reason = "no text fits it" if reason.startswith("NoExtension") else reason
        named = [f"{keyword}: " for word, keyword in _KEYWORDS.items() if reason.startswith(word)]
        reason = clip("".join(named) + " ".join(reason.split()), 400)
        raise Invalid(f"the schema cannot be enforced: {reason}") from None
    return grammar


def _call_rules(grammars: Grammars, calls: Calls, or_answer: bool) -> list[str]:
    def literal(text: str) -> str:
        return " ".join(_lexeme(grammars, each) for each in _LEXEMES.findall(text))

    form, opener = calls.form, literal(calls.form.opener)
    if calls.required or or_answer:
        rules = [f"start: {opener} calls" + " | answer" * (not calls.required)]
    elif not opener:
        rules = [r"start: calls | /\s*[^{\s](?s:.*)/"]
    elif opener.startswith("<["):
        rules = [f"start: /(?s:.+)/? ({opener} calls)?"]
    else:
        rules = ["start: TEXT | before calls", "TEXT: /(?s:.*)/", f"before[lazy]: TEXT {opener}"]
    more = f"({literal(form.between)} call)*" if calls.several and form.between else ""
    heads = [f"{literal(form.head % name)} tool_{n}" for n, name in enumerate(calls.tools)]
    return [
        *rules,
        f"calls: {literal(form.start)} call {more} {literal(form.end)}",
        f"call: ({' | '.join(heads)}) {literal(form.tail)}",
        *(f"tool_{n}: {_json(_closed(each))}" for n, each in enumerate(calls.tools.values())),
    ]


def _lexeme(grammars: Grammars, text: str) -> str:
    tokenizer = grammars.tokenizer
    if text in MARKERS:
        tokens = tokenizer.tokenize_str(text, parse_special=True)
        if special := [token for token in tokens if tokenizer.is_special_token(token)]:
            return f"<[{special[0]}]>"
    return json.dumps(text)


def _closed(parameters: Json) -> Json:
    """A function takes no arguments but those that it names."""
    if parameters.get("type", "object") != "object":
        raise ValueError('the type of a function\'s parameters must be "object"')
    named, required = parameters.get("properties", {}), parameters.get("required", [])
    closed = (
        parameters.keys() <= _CLOSABLE
        and isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in named for name in required)
    )
    return {"type": "object"} | parameters | ({"additionalProperties": False} if closed else {})


def _json(schema: Json) -> str:
    return "%json " + json.dumps(_narrowed(schema) | {"x-guidance": _OPTIONS})


def _narrowed(schema: Any) -> Any:
    """To dates that exist, and to numbers whose bounds llguidance can spell."""
    if isinstance(schema, list):
        return [_narrowed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    made = schema | {key: _narrowed(schema[key]) for key in _SUBSCHEMAS & schema.keys()}
    for key in _NAMED_SUBSCHEMAS & schema.keys():
        if isinstance(schema[key], dict):
            made[key] = {name: _narrowed(each) for name, each in schema[key].items()}
    for key, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(key), int | float) and sign * bound > _MOST_EXACT:
            made[key] = sign * _MOST_EXACT
    patterns = _DATE_PATTERNS.get(str(schema.get("format")))
    if patterns and isinstance(others := made.get("allOf", []), list):
        made["allOf"] = [*others, *({"pattern": pattern} for pattern in patterns)]
    return made
