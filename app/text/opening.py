"""Opens a model's tokenizer.json, with the changes that its other files ask for."""

from pathlib import Path
from typing import Any

import msgspec

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.text.tokenizer import Tokenizer


def open_tokenizer(entry: ModelEntry) -> Tokenizer:
    changes = entry.task_options.get("tokenizer", {})
    steps = {key: changes[key] for key in ("normalizer", "pre_tokenizer") if key in changes}
    try:
        text = Path(entry.folder, "tokenizer.json").read_text("utf-8-sig")
        lowercase = entry.task_options.get("lowercase", False)
        if steps or lowercase:
            text = _with_steps(text, steps, lowercase=lowercase)
        return Tokenizer(text, changes.get("added_tokens", ()))
    except (OSError, ValueError) as error:
        raise UserError(f"{entry.name}: tokenizer.json cannot be read: {error}") from None


def _with_steps(text: str, steps: dict[str, Any], *, lowercase: bool) -> str:
    parts: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw]) | steps
    if lowercase:
        rest = msgspec.json.decode(msgspec.json.encode(parts.get("normalizer")))
        lowering = [{"type": "Lowercase"}, *filter(None, [rest])]
        parts["normalizer"] = {"type": "Sequence", "normalizers": lowering}
    return msgspec.json.encode(parts).decode()
