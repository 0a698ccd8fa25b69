"""Reads what generating text takes of a language model's files."""

from pathlib import Path
from typing import Any

import msgspec

from ortserve.app.formats.files import read_json
from ortserve.app.formats.saved import Unfit
from ortserve.workers.ipc.load_spec import LanguageModel

# Unless model.yaml's `max_length` says otherwise: every sequence has cache for all of it.
DEFAULT_CONTEXT = 4096
_UNSTATED_CONTEXT = 512
# These change transformers' text. With the value that does nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
}


def read_language_model(
    folder: Path, max_length: int | None, required: bool
) -> tuple[LanguageModel, list[str]]:
    """With the saved settings that have no effect. Raises Unfit."""
    saved = (read_json(folder / name) for name in ("config.json", "generation_config.json"))
    settings = {key: value for each in saved for key, value in each.items() if value is not None}
    try:
        words = settings.get("bad_words_ids", [])
        idle = _NOT_APPLIED | {"bad_words_ids": [word for word in words if len(word) == 1]}
        fields = _fields(settings, max_length) | {"required": required}
        fields["banned"] = settings.get("suppress_tokens", []) + [
            w[0] for w in words if len(w) == 1
        ]
        model = msgspec.convert(fields, LanguageModel)
    except (msgspec.ValidationError, TypeError) as error:
        raise Unfit(f"config.json does not describe a language model: {error}") from None
    if not all(0 <= token < model.vocabulary for token in (*model.banned, *model.opening)):
        raise Unfit("generation_config.json names a token that is not in the vocabulary")
    return model, [key for key, value in idle.items() if settings.get(key, value) != value]


def _fields(settings: dict[str, Any], max_length: int | None) -> dict[str, Any]:
    longest = settings.get("max_position_embeddings") or settings.get("n_positions")
    window = settings.get("use_sliding_window", True) and settings.get("sliding_window")
    # Within its window, such attention is the ordinary kind.
    limits = [limit for limit in (longest, window) if limit]
    if max_length and limits and max_length > min(limits):
        raise Unfit(f"max_length is {max_length}, and the model's own limit is {min(limits)}")
    ends, encodes = settings.get("eos_token_id", []), settings.get("is_encoder_decoder")
    opening = [settings.get(key) for key in ("decoder_start_token_id", "forced_bos_token_id")]
    if encodes and opening[0] is None:
        raise Unfit("config.json has no decoder_start_token_id")
    return {
        "vocabulary": settings.get("vocab_size"),
        "context": max_length or min(DEFAULT_CONTEXT, *limits or [_UNSTATED_CONTEXT]),
        "ends": ends if isinstance(ends, list) else [ends],
        "source_width": settings.get("d_model", settings.get("hidden_size")) if encodes else None,
        "opening": [token for token in opening if token is not None] if encodes else [],
    }
