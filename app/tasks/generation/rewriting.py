"""`InferenceClient`'s summarization and translation, by an encoder-decoder."""

import asyncio
from typing import Any, Literal

import msgspec

from ortserve.app.errors import Invalid
from ortserve.app.formats.generation_config import Decoding
from ortserve.app.inference.call import Call
from ortserve.app.inference.model import Model
from ortserve.app.protocol.schemas import Json
from ortserve.app.protocol.wording import clip, listed, quoted
from ortserve.app.task_api.hub_task import blaming, read_texts
from ortserve.app.tasks.generation.fields import MOST_CHOICES
from ortserve.app.tasks.generation.writer import Piece, Writer, WritingOrder

# As transformers' pipelines, where nothing else says.
_MOST_TOKENS = 256


class RewriteParameters(Decoding, frozen=True, kw_only=True):
    src_lang: str | None = None
    tgt_lang: str | None = None
    truncation: bool | Literal["do_not_truncate", "longest_first", "only_first"] | None = None
    clean_up_tokenization_spaces: bool | None = None
    # More of the same.
    generate_parameters: dict[str, Any] | None = None


class SavedUse(Decoding, frozen=True, kw_only=True):
    """An entry of config.json's `task_specific_params`."""

    prefix: str | None = None


async def rewrite(
    call: Call,
    model: Model,
    writer: Writer,
    uses: dict[str, SavedUse],
    parameters: RewriteParameters,
    inputs: list[Any],
) -> list[Json]:
    if len(inputs) > MOST_CHOICES:
        raise Invalid(f"inputs has {len(inputs)} texts, and may have {MOST_CHOICES}")
    asked = _asked(parameters)
    if parameters.clean_up_tokenization_spaces:
        raise Invalid("clean_up_tokenization_spaces is not supported, except as false")
    cut = parameters.truncation not in (None, False, "do_not_truncate")

    def prepare(number: int, row: Any) -> tuple[str, WritingOrder]:
        with blaming(number if len(inputs) > 1 else None):
            (text,) = read_texts(row, ("text",))
            name = _use(uses, parameters, text)
            use = uses.get(name, SavedUse())
            text = (use.prefix or "") + text.removeprefix(use.prefix or "")
            prompt = writer.tokenise(call, text, add_special=True, cut=cut)
            decoding = writer.saved.under(use).under(asked)
            if decoding.do_sample is None and asked.temperature is None:
                decoding = decoding.under(Decoding(do_sample=False))
            if (decoding.num_return_sequences or 1) > 1:
                raise Invalid("num_return_sequences is not supported, except as 1")
            most = writer.most_tokens(prompt, decoding) or _MOST_TOKENS
            return name, writer.order(prompt, decoding, most)

    prepared = await asyncio.to_thread(lambda: [prepare(*each) for each in enumerate(inputs)])
    texts = [""] * len(inputs)

    async def emit(piece: Piece) -> None:
        texts[piece.index] += piece.text

    await writer.write(call, model, [order for _, order in prepared], emit)
    return [dict.fromkeys(_keys(n), text) for (n, _), text in zip(prepared, texts, strict=True)]


def _asked(parameters: RewriteParameters) -> Decoding:
    more = parameters.generate_parameters or {}
    if unknown := more.keys() - Decoding.__struct_fields__:
        raise Invalid(f"{quoted(min(unknown))} in generate_parameters is not supported")
    try:
        asked = Decoding().under(parameters).under(msgspec.convert(more, Decoding))
    except msgspec.ValidationError as error:
        raise Invalid(clip(str(error).replace("`$", "`generate_parameters"), 300)) from None
    if asked.max_new_tokens == 0:
        raise Invalid("max_new_tokens must be 1 or more")
    if (asked.num_beams or 1) > 1:
        raise Invalid("num_beams is not supported, except as 1")
    return asked


def _use(uses: dict[str, SavedUse], parameters: RewriteParameters, text: str) -> str:
    """The client does not say which it wants, but by its languages or the text's prefix."""
    if parameters.src_lang or parameters.tgt_lang:
        pairs = {n: n.removeprefix("translation_").partition("_to_")[::2] for n in uses}
        pairs = {name: pair for name, pair in pairs.items() if pair[1]}
        for name, (source, target) in pairs.items():
            if parameters.src_lang in (None, source) and parameters.tgt_lang == target:
                return name
        known = listed(f"{source} to {target}" for source, target in pairs.values())
        raise Invalid(
            f"this model translates {known}; give src_lang and tgt_lang as one of those"
            if pairs
            else "this model's config.json names no languages; leave src_lang and tgt_lang out"
        )
    begun = (name for name, use in uses.items() if use.prefix and text.startswith(use.prefix))
    return next(begun, "summarization" * ("summarization" in uses))


def _keys(use: str) -> list[str]:
    """A summary never passes for a translation. A model with one use only answers both calls."""
    keys = {"summarization": "summary_text", "translation": "translation_text"}
    return [key for start, key in keys.items() if use.startswith(start)] or list(keys.values())
