"""A language model writes text, token by token: on OpenAI's three routes, and the Hub's."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.folder import decoder_beside
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.outline import check_complete, outline
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.formats.tokenizer_files import CONFIG, TOKENIZER, tokenizer_options
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import STRING, Json, list_of, record
from ortserve.app.task_api import routes
from ortserve.app.task_api.hub_task import HUB_ENDPOINT, HubTask
from ortserve.app.task_api.task import Endpoint, Example, TaskPlan
from ortserve.app.tasks.generation import responses
from ortserve.app.tasks.generation.answers import ReplyCodec, answer, assign_chat, assign_completion
from ortserve.app.tasks.generation.fields import ChatFields, CompletionFields, OpenAiBodyReader
from ortserve.app.tasks.generation.openapi import openai_paths
from ortserve.app.tasks.generation.replies import CHAT, COMPLETIONS, ChatCodec, CompletionCodec
from ortserve.app.tasks.generation.responses import RESPONSES, ResponseCodec, ResponseFields
from ortserve.app.tasks.generation.rewriting import RewriteParameters, SavedUse, rewrite
from ortserve.app.tasks.generation.settings import read_language_model, read_uses, unapplied
from ortserve.app.tasks.generation.writer import Writer

if TYPE_CHECKING:
    from ortserve.app.tasks.generation.template import Templates

_COMPLETION_READER, _CHAT_READER = OpenAiBodyReader(CompletionFields), OpenAiBodyReader(ChatFields)
_RESPONSE_READER = OpenAiBodyReader(ResponseFields, responses.NEUTRAL)


async def complete(request: Request) -> Reply:
    fields = await _COMPLETION_READER.read(request.body)
    model = _chosen(request.call, fields.model)
    writer = model.task.writer
    assigned = await asyncio.to_thread(assign_completion, request, writer, fields)
    codec = CompletionCodec(request, model.name, fields, assigned.orders[0].sampling.scored)
    return await answer(request.call, model, writer, assigned, codec, bool(fields.stream))


async def chat(request: Request) -> Reply:
    fields = await _CHAT_READER.read(request.body)
    model = _chosen(request.call, fields.model)
    codec = ChatCodec(request, model.name, fields, bool(fields.logprobs))
    return await _converse(request, model, fields, codec)


async def respond(request: Request) -> Reply:
    fields = await _RESPONSE_READER.read(request.body)
    model = _chosen(request.call, fields.model)
    codec = ResponseCodec(request, model.name, fields)
    return await _converse(request, model, fields.as_chat(), codec)


async def _converse(request: Request, model: Model, fields: ChatFields, codec: ReplyCodec) -> Reply:
    writer, templates = model.task.writer, model.task.templates
    if isinstance(templates, str):
        raise Invalid(f"model {model.name!r} {templates}; use {COMPLETIONS}")
    assigned = await asyncio.to_thread(assign_chat, request, writer, templates, fields)
    return await answer(request.call, model, writer, assigned, codec, bool(fields.stream))


def _chosen(call: Call, name: str | None) -> Model:
    _check_generates(model := routes.choose_model(call, TextGeneration.name, name))
    return model


def _check_generates(model: Model) -> None:
    if not isinstance(model.task, TextGeneration):
        raise Invalid(f"model {model.name!r} serves only tensors: its tokenizer cannot be read")
    if not model.traits.generation:
        raise Invalid(f"model {model.name!r} serves only tensors: {model.traits.report[-1].reason}")


class TextGeneration(HubTask):
    endpoints = (
        Endpoint(COMPLETIONS, complete, openai=True),
        Endpoint(CHAT, chat, openai=True),
        Endpoint(RESPONSES, respond, openai=True),
        HUB_ENDPOINT,
    )
    keys = ("max_length",)
    ingress_files = (
        *(TOKENIZER, CONFIG, "special_tokens_map.json"),
        *("chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
    )
    worker_files = (TOKENIZER,)
    parameters = RewriteParameters()
    hub_schemas = (
        STRING | {"examples": ["Horses eat hay in winter, when the grass does not grow."]},
        list_of(record({}, summary_text=STRING, translation_text=STRING)),
    )

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        if not (folder / TOKENIZER).is_file():
            raise Unfit(f"there is no {TOKENIZER} beside it; `ortserve export` writes one")
        required = manifest.task is not None
        model, decoding, foreign = read_language_model(folder, manifest.max_length, required)
        decoder = decoder_beside(graph) if model.source_width else graph
        if decoder is None:
            raise Unfit("it takes encoder_model.onnx, with decoder_model_merged.onnx beside it")
        check_complete(decoder)
        if not any(name.startswith("present.") for name in outline(decoder).outputs):
            raise Unfit("the export has no cache; `ortserve export` makes one that has")
        return TaskPlan(
            options={
                "tokenizer": tokenizer_options(folder, SavedSettings(folder / CONFIG)),
                "decoding": msgspec.to_builtins(decoding),
                "uses": msgspec.to_builtins(read_uses(folder) if model.source_width else {}),
            },
            language_model=model,
            companions={"decoder": str(decoder)} if model.source_width else {},
            warnings=unapplied(decoding, foreign),
        )

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        return openai_paths(names) | super().openapi_paths(names)

    def __init__(self, served: ServedModel) -> None:
        from ortserve.app.tasks.generation.template import read_templates

        entry, traits = served.entry, served.traits.generation
        self.writer = Writer(entry, traits.context if traits else 0)
        self.templates: Templates | str = read_templates(Path(entry.folder))
        self._uses = msgspec.convert(entry.task_options["uses"], dict[str, SavedUse])

    def example(self, model: Model) -> Example | None:  # type: ignore[override]
        if not model.traits.generation:
            return None
        path, fields = CHAT, {"messages": [{"role": "user", "content": "Who eats hay?"}]}
        asked = {"prompt": "Once upon a time"} if isinstance(self.templates, str) else fields
        body = json.dumps({"model": model.name, **asked, "max_tokens": 32})
        return Example((path if asked is fields else COMPLETIONS).lstrip("/"), body)

    async def reply(self, call: Call, model: Model, inputs: Any) -> Any:
        _check_generates(model)
        if not self.writer.model.source_width:
            raise Invalid(
                f"model {model.name!r} has no encoder, so it neither summarises nor translates "
                f"here; use {COMPLETIONS} or {CHAT}"
            )
        texts = inputs if isinstance(inputs, list) else [inputs]
        return await rewrite(call, model, self.writer, self._uses, self.parameters, texts)
