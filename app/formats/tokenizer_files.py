"""Where transformers departs from tokenizer.json, because another of a model's files tells it to.

The rules follow the loaders of its releases 4.57 and 5.27. Where they differ, it is refused.
"""

from pathlib import Path
from typing import Any

import msgspec

from ortserve.app.errors import UserError
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.formats.sentence_files import SentenceFiles

TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
_SPECIAL_MAP = "special_tokens_map.json"
# Their classes take tokenizer.json as it is.
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
# In release 4, theirs add exactly the tokens that add_bos_token and add_eos_token ask for.
_REWRITING = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPECIAL_KEYS = tuple(f"{n}_token" for n in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Json = dict[str, Any]


class _Steps(msgspec.Struct):
    """All of tokenizer.json but its vocabulary, which may take many megabytes."""

    added_tokens: list[Json] = []
    normalizer: Json | None = None
    pre_tokenizer: Json | None = None
    post_processor: Json | None = None
    truncation: Json | None = None


def tokenizer_config(folder: Path, files: SentenceFiles) -> SavedSettings:
    config = SavedSettings(folder / CONFIG)
    config.values |= files.tokenizer_arguments().values
    return config


def tokenizer_options(folder: Path, config: SavedSettings) -> Json:
    """For TextModel: only what differs from using tokenizer.json as it is. Raises Unfit."""
    steps = _read_steps(folder / TOKENIZER)
    for key in ("auto_map", "from_slow", "fix_mistral_regex"):
        if config.get(key):
            raise config.refusal(key)
    _check_ends(config, steps)
    side = config.text("truncation_side") or (steps.truncation or {}).get("direction") or "right"
    if str(side).lower() not in ("left", "right"):
        raise UserError(f"{config.path}: truncation_side must be left or right, but is {side!r}")
    inputs = config.get("model_input_names")
    options = {
        "normalizer": _normalizer(config, steps.normalizer or {}),
        "pre_tokenizer": _pre_tokenizer(config, steps.pre_tokenizer or {}),
        "added_tokens": _added_tokens(folder, config, steps),
        "cut_left": side.lower() == "left",
        "split_special_tokens": config.flag("split_special_tokens"),
        "no_token_types": isinstance(inputs, list) and "token_type_ids" not in inputs,
    }
    return {key: value for key, value in options.items() if value}


def mask_token(folder: Path, config: SavedSettings) -> int:
    """Its id. Raises Unfit."""
    named = config.get("mask_token") or SavedSettings(folder / _SPECIAL_MAP).get("mask_token")
    # Where no file names it, the tokenizer's class does.
    names = [_token(named)["content"]] if named else ["[MASK]", "<mask>"]
    for token in _read_steps(folder / TOKENIZER).added_tokens:
        if token.get("content") in names and isinstance(token.get("id"), int):
            return int(token["id"])
    raise Unfit(f"{TOKENIZER} has no special token {' or '.join(names)}")


def _read_steps(path: Path) -> _Steps:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=_Steps)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _normalizer(config: SavedSettings, saved: Json) -> Json | None:
    if saved.get("type") != "BertNormalizer" or _is_of(config, _GENERIC):
        return None
    stated = {
        own: config.flag(key) for key, own in _NORMALIZER_KEYS.items() if key in config.values
    }
    # Only strip_accents may be null, which ties it to lowercase.
    changed = saved | {k: v for k, v in stated.items() if v is not None or k == "strip_accents"}
    return changed if changed != saved else None


def _pre_tokenizer(config: SavedSettings, saved: Json) -> Json | None:
    if (wanted := config.flag("add_prefix_space")) is None:
        return None
    if saved.get("type") == "Metaspace" and not _is_of(config, _GENERIC):
        adds = saved.get("prepend_scheme") != "never" and saved.get("add_prefix_space", True)
        if adds != wanted:
            raise _conflict(config, "add_prefix_space")
    if saved.get("type") == "ByteLevel" and saved.get("add_prefix_space") != wanted:
        if _is_of(config, _GENERIC):
            raise _conflict(config, "add_prefix_space")
        return saved | {"add_prefix_space": wanted}
    return None


def _check_ends(config: SavedSettings, steps: _Steps) -> None:
    for key, end in (("add_bos_token", 0), ("add_eos_token", -1)):
        wanted = config.flag(key)
        matters = wanted or (wanted is False and _is_of(config, _REWRITING))
        if matters and wanted != _adds_token(steps.post_processor or {}, end):
            raise _conflict(config, key)


def _adds_token(processor: Json, end: int) -> bool:
    if processor.get("type") == "Sequence":
        return any(_adds_token(each, end) for each in processor.get("processors", ()))
    if template := processor.get("single"):
        return "SpecialToken" in template[end]
    return processor.get("type") in ("BertProcessing", "RobertaProcessing")


def _added_tokens(folder: Path, config: SavedSettings, steps: _Steps) -> list[Json]:
    """Words to match whole in a text, which tokenizer.json lacks or matches in another way."""
    saved = {token.get("content"): token for token in steps.added_tokens}
    listed = config.section("added_tokens_decoder")
    tokens = [_token(listed.section(number).values) for number in listed.values]
    changed = [t for t in tokens if not t.items() <= saved.get(t["content"], {}).items()]
    # RoBERTa's class and its kin set how this one is matched, whatever the file says.
    changed = [t for t in changed if t["content"] != "<mask>" or "<mask>" not in saved]
    named = config.values
    if not tokens:
        # The files of older releases.
        named = named | SavedSettings(folder / _SPECIAL_MAP).values
        words = SavedSettings(folder / "added_tokens.json")
        by_id = sorted(words.values, key=lambda word: words.number(word) or 0)
        changed += [{"content": word} for word in by_id if word not in saved]
    special = [named.get(key) for key in _SPECIAL_KEYS]
    special += [t for key in _SPECIAL_LISTS if isinstance(named.get(key), list) for t in named[key]]
    known = {*saved, *(token["content"] for token in changed)}
    more = (_token(token) | {"special": True} for token in special if token)
    return changed + [token for token in more if token["content"] not in known]


def _token(given: object) -> Json:
    if not isinstance(given, dict):
        return {"content": str(given)}
    flags = {key: bool(given[key]) for key in _TOKEN_FLAGS if key in given}
    return {"content": str(given.get("content")), **flags}


def _is_of(config: SavedSettings, classes: tuple[str, ...]) -> bool:
    return (config.text("tokenizer_class") or "").startswith(classes)


def _conflict(config: SavedSettings, key: str) -> Unfit:
    return Unfit(f"{CONFIG} sets {key} to {config.get(key)}, and {TOKENIZER} does the opposite")
