"""A model's chat template. It comes with the model, so it runs in a sandbox and within limits."""

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from time import thread_time
from typing import Any, NoReturn

from jinja2.exceptions import SecurityError, TemplateError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ortserve.app.errors import Failed, Invalid
from ortserve.app.formats.files import read_json
from ortserve.workers.ipc.logs import log

FILES = ("chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json")
MOST_SECONDS = 2.0
_MOST_REPEATED = 1 << 20
# transformers' own tag, which only marks the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(each) if hasattr(each, "__len__") else abs(each) for each in (left, right)]
        if sizes[0] * sizes[1] > _MOST_REPEATED or (operator == "**" and sizes[1] > 64):
            raise SecurityError("it makes a value that is too large")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        """Raises TemplateError."""
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own escapes for HTML.
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(tokens, raise_exception=_refuse, strftime_now=_now)
        source = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true"), source)
        self._template = sandbox.from_string(source)

    def render(self, messages: list[dict[str, str]]) -> str:
        """It blocks. The text ends where the assistant is to speak."""
        end, before = thread_time() + MOST_SECONDS, sys.gettrace()

        def watch(*_: object) -> Any:
            if thread_time() > end:
                raise SecurityError(f"it ran for over {MOST_SECONDS:g} s")
            return watch

        sys.settrace(watch)
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Invalid:
            raise
        except Exception as error:  # A template can raise whatever its expressions do.
            log.error("a chat template failed: %s", error)
            raise Failed(
                "the model's chat template failed; the server's log has the cause"
            ) from None
        finally:
            sys.settrace(before)


def read_template(folder: Path) -> ChatTemplate | str:
    """Or why there is none."""
    config = read_json(folder / FILES[2]) | read_json(folder / FILES[1])
    source = config.get("chat_template")
    tokens = {
        key: str(value.get("content") if isinstance(value, dict) else value)
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    try:
        if (folder / FILES[0]).exists():
            source = (folder / FILES[0]).read_text("utf-8-sig")
        elif isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        return ChatTemplate(source, tokens) if source else "has no chat template"
    except (TemplateError, UnicodeDecodeError, KeyError, TypeError) as error:
        return f"has a chat template that cannot be read ({error})"


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise Invalid(f"the model's chat template refuses these messages: {reason}")


def _now(form: str) -> str:
    return datetime.now().strftime(form)
