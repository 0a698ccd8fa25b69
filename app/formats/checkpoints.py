"""A model as PyTorch's libraries saved it, and whether it can be exported."""

from importlib.util import find_spec
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats import exports
from ortserve.app.formats.architectures import Clues, recognise
from ortserve.app.formats.files import inside, read_json
from ortserve.app.formats.folder import matching
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.saved import SavedSettings
from ortserve.app.formats.sentence_files import MODULES
from ortserve.workers.ipc.weights import file_digest, stamp

TASKS = (
    *("embeddings", "rerank", "text-classification", "token-classification", "question-answering"),
    *("zero-shot-classification", "fill-mask", "sparse-embeddings"),
    *("image-embeddings", "image-text-embeddings"),
    *("image-classification", "object-detection", "generation"),
    *("transcription", "ctc-transcription"),
)
# timm's, which transformers' own class can load.
PLAIN_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101")


def refuse_unexportable(name: str, folder: Path) -> None:
    """Raises what `ortserve export` would, so that nobody is told to install and run it in vain."""
    if read_json(folder / "config.json").keys() & {"model_type", "pretrained_cfg"}:
        checkpoint = Checkpoint(name, folder)
        checkpoint.refuse_own_code(checkpoint.task(None))


def exported(name: str, folder: Path) -> Path:
    """The export of what this folder now holds, which is made unless the cache has it."""
    refuse_unexportable(name, folder)
    stamps = {path: stamp(path) for path in saved_files(folder)}
    content = [(str(p.relative_to(folder)), file_digest(p, then)) for p, then in stamps.items()]
    export = exports.place(content)
    exports.make(export, str(folder), folder.name, name, {str(p): stamps[p] for p in stamps})
    return export


def saved_files(folder: Path) -> list[Path]:
    """What an export may read. A trainer's earlier checkpoints within the folder do not count."""
    folders = dict.fromkeys([folder, *_module_folders(str(folder), folder)])
    patterns = (*exports.SMALL_FILES, "*.safetensors")
    return [path for each in folders for path in matching(each, patterns) if path.is_file()]


def _module_folders(name: str, folder: Path) -> list[Path]:
    """The folder of each of sentence-transformers' modules."""
    folders = []
    for module in read_json(folder / MODULES, list):
        kind = str(module.get("type") if isinstance(module, dict) else module)
        if not kind.startswith("sentence_transformers."):
            raise UserError(f"{name} needs its own code, {kind[:80]}, which is never run")
        path = str(module.get("path") or "")
        folders.append(inside(folder, path, f"{MODULES}: path") if path else folder)
    return folders


class Checkpoint:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self._modules = _module_folders(name, folder)
        # The oldest sentence-transformers models keep their transformer in a subfolder.
        self.network = self._modules[0] if self._modules else self.folder
        self.config = SavedSettings(self.network / "config.json")
        if not (self.config.get("model_type") or self.config.get("pretrained_cfg")):
            raise UserError(f"{name} is no transformers model: no config.json gives its model_type")
        if self.config.get("quantization_config"):
            raise UserError(f"{name} is quantised for PyTorch; export the model that it came from")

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
        without_timm = task == "image-classification" and self.is_plain_resnet()
        if self.config.get("pretrained_cfg") and not (without_timm or find_spec("timm")):
            raise UserError(f"{self.name} is exported only with timm: {exports.how_to_add_timm()}")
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

    def is_plain_resnet(self) -> bool:
        saved = self.config
        usual = {"num_classes": saved.get("num_classes"), "in_chans": 3, "global_pool": "avg"}
        changed = saved.section("model_args").values | {"global_pool": saved.get("global_pool")}
        plain = all(value in (None, usual.get(key)) for key, value in changed.items())
        return plain and saved.get("architecture") in PLAIN_RESNETS
