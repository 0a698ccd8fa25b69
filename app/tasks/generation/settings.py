"""Reads what generating text takes of a language model's files."""

from pathlib import Path
from typing import Any

import msgspec

from ortserve.app.formats.files import read_json
from ortserve.app.formats.generation_config import (
    KEYS,
    UNSUPPORTED,
    Decoding,
    foreign_keys,
    read_generation_config,
)
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.formats.tokenizer_files import TOKENIZER
from ortserve.app.tasks.generation.rewriting import SavedUse
from ortserve.workers.ipc.load_spec import LanguageModel

# Unless model.yaml's `max_length` says otherwise, the KV cache is sized for sequences of so many.
_USUAL_CONTEXT = 4096
# Rotary angles are kept for every position.
_MOST_CONTEXT = 1 << 17
_UNSTATED_CONTEXT = 512
# Older releases of transformers wrote these into every config.json, whatever its author meant.
_BOILERPLATE = {"max_length": 20, "top_k": 50, "do_sample": False}
# These rotary scalings change with the length, and an export holds only that for short texts.
_TWO_SCALES = ("longrope", "su")
_SHARED_TOKENS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")


def read_language_model(
    folder: Path, max_length: int | None, required: bool
) -> tuple[LanguageModel, Decoding, list[str]]:
    """With the saved keys that are no settings of transformers. Raises Unfit."""
    config = {k: v for k, v in read_json(folder / "config.json").items() if v is not None}
    if not isinstance(size := config.get("vocab_size"), int):
        raise Unfit("config.json has no vocab_size")
    decoding, named = read_generation_config(saved := _saved(folder, config), size)
    opening = []
    if config.get("is_encoder_decoder"):
        starts = (named.decoder_start_token_id, named.bos_token_id)
        if (start := next((token for token in starts if token is not None), None)) is None:
            raise Unfit("config.json has no decoder_start_token_id")
        opening = [start, *named.rules().forced_first]
        if len(opening) > 1:
            decoding = _less_the_forced_token(decoding)
    try:
        fields = _fields(config, max_length) | {
            "tokenizer": str(folder / TOKENIZER),
            "rules": named.rules(),
            "banned": named.banned(),
            "opening": opening,
            "required": required,
        }
        model = msgspec.convert(fields, LanguageModel, from_attributes=True)
    except (msgspec.ValidationError, TypeError) as error:
        raise Unfit(f"config.json does not describe a language model: {error}") from None
    return model, decoding, foreign_keys(saved)


def read_uses(folder: Path) -> dict[str, SavedUse]:
    """The settings for each of transformers' pipelines. Raises Unfit."""
    config = SavedSettings(folder / "config.json")
    uses, found = config.section("task_specific_params"), {}
    for name in uses.values:
        use = uses.section(name)
        for key in set(UNSUPPORTED) & set(use.others(())):
            raise use.refusal(key)
        try:
            found[name] = msgspec.convert(use.values, SavedUse)
        except msgspec.ValidationError as error:
            raise Unfit(f"config.json: task_specific_params: {error}") from None
    return found


def unapplied(decoding: Decoding, foreign: list[str]) -> tuple[str, ...]:
    """Warnings, of the saved settings that have no effect."""
    beams = "num_beams has no effect: there is no search with beams"
    unknown = f"generation_config.json sets {', '.join(foreign)}, which transformers does not know"
    return (beams,) * ((decoding.num_beams or 1) > 1) + (unknown,) * bool(foreign)


def _less_the_forced_token(saved: Decoding) -> Decoding:
    """It is part of the opening here, and a new token to transformers."""
    most, least = saved.max_new_tokens, saved.min_new_tokens
    return msgspec.structs.replace(
        saved, max_new_tokens=most and max(1, most - 1), min_new_tokens=least and least - 1
    )


def _saved(folder: Path, config: dict[str, Any]) -> SavedSettings:
    """As in transformers, config.json speaks for generation only where the other file is absent."""
    if (path := folder / "generation_config.json").exists():
        own = {key: value for key, value in read_json(path).items() if value is not None}
        return SavedSettings(path, {key: config.get(key) for key in _SHARED_TOKENS} | own)
    keys = (key for key in (*KEYS, *UNSUPPORTED) if config.get(key) != _BOILERPLATE.get(key))
    return SavedSettings(folder / "config.json", {key: config.get(key) for key in keys})


def _fields(settings: dict[str, Any], max_length: int | None) -> dict[str, Any]:
    longest = settings.get("max_position_embeddings") or settings.get("n_positions")
    rotary = settings.get("rope_scaling") or settings.get("rope_parameters")
    limits = [longest] if longest else []
    if isinstance(rotary, dict) and rotary.get("rope_type", rotary.get("type")) in _TWO_SCALES:
        short = (settings | rotary).get("original_max_position_embeddings")
        limits += [short] if short else []
    if max_length and limits and max_length > min(limits):
        raise Unfit(f"max_length is {max_length}, and the model's own limit is {min(limits)}")
    encodes = settings.get("is_encoder_decoder")
    own = min(_USUAL_CONTEXT if encodes else _MOST_CONTEXT, *limits or [_UNSTATED_CONTEXT])
    return {
        "vocabulary": settings.get("vocab_size"),
        "context": max_length or own,
        "usual_context": max_length or min(own, _USUAL_CONTEXT),
        "source_width": settings.get("d_model", settings.get("hidden_size")) if encodes else None,
    }
