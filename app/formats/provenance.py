"""Finds the original of an ONNX copy, for the sentence-transformers files that copies leave out."""

import functools
import re
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats import hub
from ortserve.app.formats.files import read_json, read_text
from ortserve.app.formats.folder import SENTENCE_FILES
from ortserve.app.formats.sentence_files import MODULES, Origin

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# A model that was trained further is no copy, and may pool otherwise than its base.
_RETRAINED = ("finetune", "adapter", "merge")
_NETWORK_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")


class NoOriginal(Exception):
    """Says why. `passing` means that another try may find one."""

    def __init__(self, reason: str, *, passing: bool = False) -> None:
        super().__init__(reason)
        self.passing = passing


def find_original(copy: Path) -> Origin:
    """Raises NoOriginal."""
    config = read_json(copy / "config.json")
    name = _named_in_card(copy / hub.CARD) or config.get("_name_or_path")
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        raise NoOriginal(f"neither its {hub.CARD} nor its config.json names an original on the Hub")
    try:
        folder = _settings_of(name)
    except UserError as error:
        passing = not isinstance(error, hub.NotOnHub)
        raise NoOriginal(f"its original {error}", passing=passing) from None
    if not (folder / MODULES).is_file():
        raise NoOriginal(f"{name}, which it names as its original, lacks them too")
    theirs = read_json(folder / "config.json")
    for key in _NETWORK_KEYS:
        if key in config and key in theirs and config[key] != theirs[key]:
            raise NoOriginal(f"{name}, which it names as its original, has another {key}")
    return Origin(name, folder)


def _named_in_card(path: Path) -> object:
    from huggingface_hub import ModelCard
    from yaml import YAMLError

    try:
        card = ModelCard(read_text(path), ignore_metadata_errors=True).data
    except (UserError, YAMLError, ValueError):
        return None
    base = card.get("base_model")
    bases = base if isinstance(base, list) else [base]
    # transformers' Trainer tags its cards, and the config then names the base too.
    trained = "generated_from_trainer" in (card.get("tags") or ())
    if trained or len(bases) > 1 or card.get("base_model_relation") in _RETRAINED:
        raise NoOriginal(f"its {hub.CARD} says that it was trained further, and is no copy")
    return next(iter(bases), None)


# A model is read several times for one load, and every reading must agree.
@functools.cache
def _settings_of(name: str) -> Path:
    address = hub.Address(name, None, None)
    with hub.explained(address):
        return hub.snapshot(address, ["config.json", *SENTENCE_FILES])
