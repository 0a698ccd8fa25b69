"""A model's chat template. It comes with the model, so it runs in a sandbox and within limits."""

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from time import thread_time
from typing import Any, NamedTuple, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ortserve.app.errors import Failed, Invalid
from ortserve.app.formats.files import read_json
from ortserve.app.protocol.schemas import Json
from ortserve.app.tasks.generation.tool_calls import PLAIN, form_of
from ortserve.workers.ipc.logs import log

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
MOST_SECONDS = 2.0
_MOST_REPEATED = 1 << 20
# transformers' own tag, which only marks the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_PROBE_CALL = {"name": "probed_function", "arguments": {"a": 1}}
_READABLE_CALL = re.compile(r"""name['"]: *['"]probed_function|probed_function\[(ARGS|CALL_ID)""")


class _Dict:
    """`dict` itself is a class, whose attributes lead to every other."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **more: Any) -> dict[Any, Any]:
        return dict(*pairs, **more)


class _Namespace(Namespace):
    """A name such as `__html__` would be called by the interpreter, outside the sandbox."""

    def __init__(self, /, *pairs: Any, **more: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **more).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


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
        sandbox.globals.update(dict=_Dict(), namespace=_Namespace, tools=None, documents=None)
        source = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true"), source)
        tree = sandbox.parse(source)
        self.knows_tools = any(node.name == "tools" for node in tree.find_all(nodes.Name))
        self._template = sandbox.from_string(tree)
        self.form = form_of(source) if self.knows_tools else PLAIN
        self.knows_calls = "tool_calls" in source
        # Why the model cannot be left to choose whether it calls a tool.
        self.why_no_auto = self._judge_calls() if self.knows_tools else "knows no tools"

    def render(self, messages: list[Json], variables: Json | None = None) -> str:
        """It blocks. The text ends where the assistant is to speak."""
        try:
            return self._render(messages, variables or {})
        except Invalid:
            raise
        except Exception as error:  # A template can raise whatever its expressions do.
            unusual = variables or any("tool_calls" in message for message in messages)
            if unusual and not isinstance(error, SecurityError):
                raise Invalid(
                    "the model's chat template cannot use these tools, calls or variables: "
                    + str(error)[:200]
                ) from None
            log.error("a chat template failed: %s", type(error).__name__)
            raise Failed(f"the model's chat template failed: {str(error)[:200]}") from None

    def _judge_calls(self) -> str | None:
        """By how it writes an earlier call. One that writes none is taken to want a known form."""
        call = {"id": "a" * 9, "type": "function", "function": _PROBE_CALL}
        messages: list[Json] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        parameters = {"type": "object", "properties": {}}
        function = {"name": "other", "description": "", "parameters": parameters}
        try:
            text = self._render(messages, {"tools": [{"type": "function", "function": function}]})
        except Exception:  # It is left to fail for a request, which is then told why.
            return None
        if "probed_function" in text and not _READABLE_CALL.search(text):
            return "writes calls of tools in a form that is not supported"
        return None

    def _render(self, messages: list[Json], variables: Json) -> str:
        end, before = thread_time() + MOST_SECONDS, sys.gettrace()

        def watch(*_: object) -> Any:
            if thread_time() > end:
                raise SecurityError(f"it ran for over {MOST_SECONDS:g} s")
            return watch

        sys.settrace(watch)
        try:
            return self._template.render(variables, messages=messages, add_generation_prompt=True)
        finally:
            sys.settrace(before)


class Templates(NamedTuple):
    usual: ChatTemplate
    with_tools: ChatTemplate


def read_templates(folder: Path) -> Templates | str:
    """Or why there are none."""
    config = read_json(folder / "special_tokens_map.json")
    config |= read_json(folder / "tokenizer_config.json")
    saved = config.get("chat_template")
    tokens = {
        key: str(value.get("content") if isinstance(value, dict) else value)
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    try:
        paths = {name: folder / file for name, file in _FILES.items() if (folder / file).exists()}
        listed = saved if isinstance(saved, list) else [{"name": "default", "template": saved}]
        sources = {each["name"]: each["template"] for each in listed}
        sources |= {name: path.read_text("utf-8-sig") for name, path in paths.items()}
        if not sources.get("default"):
            return "has no chat template"
        usual, other = ChatTemplate(sources["default"], tokens), sources.get("tool_use")
        return Templates(usual, ChatTemplate(other, tokens) if other else usual)
    except (TemplateError, UnicodeDecodeError, KeyError, TypeError) as error:
        return f"has a chat template that cannot be read ({error})"


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise Invalid(f"the model's chat template refuses these messages: {reason}")


def _now(form: str) -> str:
    return datetime.now().strftime(form)
