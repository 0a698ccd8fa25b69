"""POST /v1/completions and /v1/chat/completions: a language model writes text, token by token."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.folder import decoder_beside
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.outline import check_complete, outline
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.formats.tokenizer_files import CONFIG, TOKENIZER, tokenizer_options
from ortserve.app.inference.model import Model
from ortserve.app.protocol.events import end_events, send_event
from ortserve.app.protocol.exchange import Reply, Request
from ortserve.app.protocol.schemas import Json
from ortserve.app.task_api import routes
from ortserve.app.task_api.task import Endpoint, Example, Task, TaskPlan
from ortserve.app.tasks.generation import replies
from ortserve.app.tasks.generation.fields import ChatFields, CompletionFields, Fields, Reader
from ortserve.app.tasks.generation.replies import CHAT, COMPLETIONS, Replies
from ortserve.app.tasks.generation.settings import read_language_model
from ortserve.app.text.detokenizer import Detokenizer
from ortserve.app.text.opening import open_tokenizer
from ortserve.workers.ipc.sequence import new_tensors

if TYPE_CHECKING:
    from ortserve.app.tasks.generation.template import ChatTemplate

# As OpenAI's.
_COMPLETION_TOKENS = 16
# A request that states no deadline gets the default once for each so many tokens.
_TOKENS_PER_DEADLINE = 100
# No token is longer, so a longer text is refused before it is tokenised.
_LONGEST_TOKEN = 256
_COMPLETION_READER, _CHAT_READER = Reader(CompletionFields), Reader(ChatFields)


async def complete(request: Request) -> Reply:
    fields = await _COMPLETION_READER.read(request.body)
    model, task = _chosen(request, fields)
    match fields.prompt:
        case str(text) | [str(text)]:
            prompt = await asyncio.to_thread(task.tokenise, text, add_special=True)
        case tokens if all(isinstance(token, int) for token in tokens):
            prompt = list(map(int, tokens))
        case _:
            raise Invalid("prompt must be one text, or its token ids; send a request for each")
    most = fields.max_tokens or _COMPLETION_TOKENS
    return await task.answer(request, model, fields, prompt, most, chat=False)


async def chat(request: Request) -> Reply:
    fields = await _CHAT_READER.read(request.body)
    model, task = _chosen(request, fields)
    if isinstance(template := task.template, str):
        raise Invalid(f"model {model.name!r} {template}; use {COMPLETIONS}")
    messages = [message.for_template() for message in fields.messages]
    prompt = await asyncio.to_thread(
        lambda: task.tokenise(template.render(messages), add_special=False)
    )
    most = min(filter(None, (fields.max_tokens, fields.max_completion_tokens)), default=None)
    return await task.answer(request, model, fields, prompt, most, chat=True)


def _chosen(request: Request, fields: Fields) -> "tuple[Model, TextGeneration]":
    model = routes.choose_model(request.call, TextGeneration.name, fields.model)
    if not model.traits.generation:
        raise Invalid(f"model {model.name!r} serves only tensors: {model.traits.report[-1].reason}")
    return model, model.task


class TextGeneration(Task):
    endpoints = Endpoint(COMPLETIONS, complete, openai=True), Endpoint(CHAT, chat, openai=True)
    keys = ("max_length",)
    ingress_files = (TOKENIZER, CONFIG, "chat_template.jinja", "special_tokens_map.json")
    optional = True

    @classmethod
    def plan(cls, folder: Path, graph: Path, manifest: Manifest) -> TaskPlan:
        if not (folder / TOKENIZER).is_file():
            raise Unfit(f"there is no {TOKENIZER} beside it; `ortserve export` writes one")
        model, _, _ = read_language_model(folder, manifest.max_length, manifest.task is not None)
        decoder = decoder_beside(graph) if model.source_width else graph
        if decoder is None:
            raise Unfit("it takes encoder_model.onnx, with decoder_model_merged.onnx beside it")
        check_complete(decoder)
        if not any(name.startswith("present.") for name in outline(decoder).outputs):
            raise Unfit("the export has no cache; `ortserve export` makes one that has")
        return TaskPlan(
            options={"tokenizer": tokenizer_options(folder, SavedSettings(folder / CONFIG))},
            language_model=model,
            companions={"decoder": str(decoder)} if model.source_width else {},
        )

    @classmethod
    def openapi_paths(cls, names: Sequence[str]) -> Json:
        return replies.openapi_paths(names)

    def __init__(self, served: ServedModel) -> None:
        from ortserve.app.tasks.generation.template import read_template

        entry = served.entry
        assert entry.load_spec and entry.load_spec.language_model
        self._settings = entry.load_spec.language_model
        self._tokenizer = open_tokenizer(entry)
        self._split_special = "split_special_tokens" in entry.task_options["tokenizer"]
        self.template: ChatTemplate | str = read_template(Path(entry.folder))

    def example(self, model: Model) -> Example | None:
        if not model.traits.generation:
            return None
        path, fields = CHAT, {"messages": [{"role": "user", "content": "Who eats hay?"}]}
        asked = {"prompt": "Once upon a time"} if isinstance(self.template, str) else fields
        body = json.dumps({"model": model.name, **asked, "max_tokens": 32})
        return Example((path if asked is fields else COMPLETIONS).lstrip("/"), body)

    def tokenise(self, text: str, add_special: bool) -> list[int]:
        if len(text) > _LONGEST_TOKEN * self._settings.context:
            raise self._too_long(f"{len(text)} characters")
        split = self._split_special and add_special
        return self._tokenizer.encode([text], add_special=add_special, split_special=split)[0].ids

    async def answer(
        self,
        request: Request,
        model: Model,
        fields: Fields,
        prompt: list[int],
        most: int | None,
        chat: bool,
    ) -> Reply:
        call, settings, reply = request.call, self._settings, Replies(model.name, chat)
        self._check(prompt)
        source, opening = (prompt, settings.opening) if settings.source_width else ([], prompt)
        limit = min(most or settings.context, settings.context - len(opening))
        tensors = new_tensors(np.array(opening), np.array(source, np.int64), limit)
        before = [] if chat or source else prompt
        text = Detokenizer(self._tokenizer.decode, before, fields.stops())
        open_by, count, ended, pieces = call.deadline, 0, False, []
        call.extend(limit / _TOKENS_PER_DEADLINE)
        async with call.generate(model, tensors, fields.sampling(), open_by) as generation:
            while not ended and (tokens := await generation.more()):
                for token in tokens:
                    count += 1
                    pieces += [] if token in settings.rules.ends else [text.add(token)]
                    if ended := text.stopped or token in settings.rules.ends:
                        break
                if fields.stream and not ended and any(pieces):
                    piece, pieces = "".join(pieces), []
                    await send_event(request, reply.chunk(piece))
        last, reason = "".join(pieces) + text.rest(), "stop" if ended else "length"
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage["total_tokens"] = len(prompt) + count
        if not fields.stream:
            return Reply([reply.whole(last, reason, usage)])
        await send_event(request, reply.chunk(last, reason))
        if fields.stream_options and fields.stream_options.include_usage:
            await send_event(request, reply.usage_chunk(usage))
        return await end_events(request)

    def _check(self, prompt: list[int]) -> None:
        settings = self._settings
        if not prompt:
            raise Invalid("the prompt is empty")
        # A decoder needs room for one token of its own.
        if len(prompt) + (not settings.source_width) > settings.context:
            raise self._too_long(f"{len(prompt)} tokens")
        if min(prompt) < 0 or max(prompt) >= settings.vocabulary:
            raise Invalid(f"the prompt's token ids must be from 0 to {settings.vocabulary - 1}")

    def _too_long(self, size: str) -> Invalid:
        return Invalid(
            f"the prompt has {size}, and the model's context is {self._settings.context} tokens"
        )
