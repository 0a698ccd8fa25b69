"""The fields of a text request. One that would change an answer is honoured or refused."""

import json
import re
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar, cast

import msgspec

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.protocol.documents import STRINGS, Misshapen, read_document
from ortserve.app.protocol.wording import listed, quoted
from ortserve.app.task_api.routes import check_characters
from ortserve.workers.ipc.logs import log

_UNKNOWN = re.compile(r"unknown field `(.*)`$", re.DOTALL)
_MOST_WARNINGS = 32
_SHORT_BYTES = 16 * 1024
_ABSENT = msgspec.Raw(b"null")
# The prompts that each input_type stands for, in order of preference.
_QUERY, _DOCUMENT = ("query", "search_query"), ("document", "passage", "corpus", "search_document")


class TextBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    truncate: bool = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    # Clients send these, and they cannot change an answer.
    user: msgspec.Raw = _ABSENT
    priority: msgspec.Raw = _ABSENT

    def cuts_left(self) -> bool | None:
        return self.truncation_direction.lower() == "left" if self.truncation_direction else None


Body = TypeVar("Body", bound=TextBody)
# By the name of a field that another server has: the values that ask for nothing, and what to use.
Foreign = Mapping[str, tuple[tuple[object, ...], str]]

FOREIGN: Foreign = {
    "truncation": ((True,), "truncate"),
    "truncation_side": ((), "truncation_direction"),
    "truncate_prompt_tokens": ((-1,), ""),
    "max_length": ((), ""),
    "add_special_tokens": ((True,), ""),
    "instruction": (("",), "prompt"),
}


class BodyReader(Generic[Body]):
    """Refuses the foreign fields. Any other unknown one is logged once, since clients add many."""

    def __init__(self, body: type[Body], route: str, foreign: Foreign) -> None:
        self._route, self._foreign = route, foreign
        fields = [(name, msgspec.Raw, _ABSENT) for name in foreign]
        self._strict, self._lenient = (
            msgspec.json.Decoder(
                msgspec.defstruct(
                    "Body", fields, bases=(body,), kw_only=True, forbid_unknown_fields=strict
                )
            )
            for strict in (True, False)
        )
        own = msgspec.defstruct("Body", [], bases=(body,), forbid_unknown_fields=True)
        self._own = msgspec.json.Decoder(own)
        self._warned: set[str] = set()

    async def read(self, text: bytes | memoryview, *, may_hold_files: bool = False) -> Body:
        # A short body of known fields alone needs no search for the foreign ones.
        if len(text) <= _SHORT_BYTES:
            try:
                return cast(Body, self._own.decode(text))
            except (ValueError, RecursionError):
                pass
        if not may_hold_files:
            await check_characters(text)
        try:
            body, _ = await read_document(text, self._strict, STRINGS, lift=False)
        except Misshapen as error:
            body, _ = await read_document(text, self._lenient, STRINGS, lift=False)
            self._warn(str(error))
        for name, (neutral, instead) in self._foreign.items():
            if (value := getattr(body, name)) is not _ABSENT and not _is_among(value, neutral):
                advice = f"use {instead}" if instead else "leave it out"
                raise Invalid(f"{name} would change the answer, and is not supported; {advice}")
        return cast(Body, body)

    def _warn(self, complaint: str) -> None:
        name = quoted(match[1] if (match := _UNKNOWN.search(complaint)) else complaint)
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            log.warning("%s ignores the unknown field %s", self._route, name)


def _is_among(value: msgspec.Raw, neutral: tuple[object, ...]) -> bool:
    return len(value) < 100 and json.loads(str(value, "utf-8", "replace")) in (None, *neutral)


class Prompts:
    """What goes before a model's texts."""

    def __init__(self, entry: ModelEntry) -> None:
        self._model = entry.name
        self._named: dict[str, str] = entry.task_options.get("prompts", {})
        self._default: str = entry.task_options.get("prompt", "")
        self._pooled: bool = entry.task_options.get("pools_prompt", True)

    def choose(
        self, prompt: str | None = None, name: str | None = None, input_type: str | None = None
    ) -> str:
        if [prompt, name, input_type].count(None) < 2:
            raise Invalid("prompt, prompt_name and input_type each choose a prompt; give only one")
        if input_type is not None:
            prompt = self._for_type(input_type)
        elif name is not None:
            if name not in self._named:
                raise self._unknown("prompt_name", name)
            prompt = self._named[name]
        if prompt and not self._pooled:
            raise Invalid(
                f"{self._model!r} leaves a prompt's tokens out of its pooling (include_prompt), "
                "which is not supported; send no prompt"
            )
        return self._default if prompt is None else prompt

    def _for_type(self, kind: str) -> str:
        if self._named.get(kind):
            return self._named[kind]
        side = next((names for names in (_QUERY, _DOCUMENT) if kind in names), ())
        # A model that names a prompt for only one side of a search takes the other side bare.
        if kind in self._named or (side and not self._named.keys().isdisjoint(_QUERY + _DOCUMENT)):
            return next(filter(None, map(self._named.get, side)), "")
        raise self._unknown("input_type", kind)

    def _unknown(self, field: str, value: str) -> Invalid:
        known = f"the prompts {listed(self._named)}" if self._named else "no prompts"
        return Invalid(
            f"{field} is {quoted(value)}, but {self._model!r} has {known}; leave it out, "
            "or add one under `prompts` in model.yaml"
        )


def schema() -> dict[str, Any]:
    """The OpenAPI properties of the optional fields that both routes have."""
    return {
        "truncate": {"type": "boolean", "default": True, "description": "Cut what is too long"},
        "truncation_direction": {"type": "string", "enum": ["left", "right"]},
        "prompt": {"type": "string", "description": "Goes before each text, or before the query"},
        "prompt_name": {"type": "string", "description": "One of the model's own prompts"},
    }
