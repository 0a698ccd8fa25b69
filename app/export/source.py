"""The original's files, in a folder or on the Hub, and the task that they ask for."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats import exports, hub
from ortserve.app.formats.architectures import Clues, recognise
from ortserve.app.formats.files import inside, read_json
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.saved import SavedSettings
from ortserve.app.formats.sentence_files import MODULES

TASKS = (
    *("embeddings", "rerank", "text-classification", "token-classification", "question-answering"),
    *("zero-shot-classification", "fill-mask", "sparse-embeddings"),
    *("image-embeddings", "image-text-embeddings"),
    *("image-classification", "object-detection", "generation"),
)
# Settings and vocabularies. A SentencePiece model is a protocol buffer, and no pickle.
_SMALL_FILES = ("*.json", "*.jinja", "vocab.txt", "merges.txt", "*.model", "*.codes")
_PICKLE = "pytorch_model.bin"


class Source:
    def __init__(self, text: str) -> None:
        self.name, self._address = text, None
        self.folder = Path(os.path.abspath(os.path.expanduser(text)))
        if not self.folder.is_dir():
            self._address = _address(text, self.folder)
            with hub.explained(self._address):
                self.folder = hub.snapshot(self._address, _SMALL_FILES)
        self._modules = self._read_modules()
        # The oldest sentence-transformers models keep their transformer in a subfolder.
        self.network = self._modules[0] if self._modules else self.folder
        self.config = SavedSettings(self.network / "config.json")
        if not (self.config.get("model_type") or self.config.get("pretrained_cfg")):
            raise UserError(f"{text} is no transformers model: no config.json gives its model_type")
        if self.config.get("quantization_config"):
            raise UserError(f"{text} is quantised for PyTorch; export the model that it came from")

    def task(self, stated: str | None) -> str:
        if stated:
            if stated not in TASKS:
                raise UserError(f"--task is {stated!r}, and must be one of {', '.join(TASKS)}")
            return stated
        clues = Clues(self.folder, Manifest(), self.network)
        if (task := recognise(clues)) and task in TASKS:
            return task
        raise UserError(
            f"{self.name} is a {clues.architecture or 'model that names no architecture'}, which "
            f"is for none of the tasks that can be exported: {', '.join(TASKS)}. If its weights "
            "suit one, name it: ortserve export SOURCE FOLDER --task TASK"
        )

    def refuse_own_code(self, task: str) -> None:
        """The libraries would put a class of their own in its place, and so fool the check."""
        classes = self.config.section("auto_map").values
        own = [classes[kind] for kind in classes if kind.startswith("AutoModel")]
        # Language models keep the entry long after transformers has taken their code in.
        if own and task != "generation":
            raise UserError(
                f"{self.name} needs its own code, {own[0]!s:.80}, which is never run. If "
                "transformers' class for its model_type is the same, export a copy whose "
                "config.json has no auto_map"
            )
        for folder in self._modules[1:]:
            named = SavedSettings(folder / "config.json").text("activation_function")
            # A dot marks a class to import. SPLADE's pooling has plain words here.
            if named and "." in named and not named.startswith("torch."):
                raise UserError(f"{self.name} needs its own code, {named:.80}, which is never run")

    def fetch_weights(self, say: Callable[[str], None]) -> None:
        if self._address:
            with hub.explained(self._address):
                self._download(self._address, say)
        for folder in dict.fromkeys([self.network, *self._modules]):
            needs = folder == self.network or (folder / _PICKLE).exists()
            if needs and not exports.has_weights(folder):
                raise UserError(
                    f"{self.name} has no {(folder / exports.WEIGHTS[0]).relative_to(self.folder)}. "
                    f"A {_PICKLE} is a pickle, which may run code, and is never read. If you "
                    "trust it, load the model and save it again, which writes safetensors"
                )

    def _download(self, address: hub.Address, say: Callable[[str], None]) -> None:
        files = hub.list_files(address, self.folder)
        for folder in dict.fromkeys([self.network, *self._modules]):
            shards = (
                SavedSettings(folder / exports.WEIGHTS[1]).section("weight_map").values.values()
            )
            for shard in sorted({str(name) for name in shards} or {exports.WEIGHTS[0]}):
                path = inside(folder, shard, f"{self.name}: a file of weights")
                name = path.relative_to(self.folder).as_posix()
                if (shards or name in files) and not path.is_file():
                    say(f"Downloading {name}")
                    hub.fetch_file(replace(address, file=None), self.folder, name)

    def _read_modules(self) -> list[Path]:
        """The folder of each of sentence-transformers' modules."""
        folders = []
        for module in read_json(self.folder / MODULES, list):
            kind = str(module.get("type") if isinstance(module, dict) else module)
            if not kind.startswith("sentence_transformers."):
                raise UserError(f"{self.name} needs its own code, {kind[:80]}, which is never run")
            path = str(module.get("path") or "")
            folders.append(inside(self.folder, path, f"{MODULES}: path") if path else self.folder)
        return folders


def _address(text: str, path: Path) -> hub.Address:
    if path.exists():
        raise UserError(f"{text} is a file: name the model's folder")
    try:
        address = hub.Address.parse(hub.SCHEME + text.removeprefix(hub.SCHEME))
    except UserError:
        address = None
    if not address or address.file or text.startswith("."):
        raise UserError(
            f"{text} is neither a folder nor a Hub name, which is owner/name[@revision]"
        )
    return address
