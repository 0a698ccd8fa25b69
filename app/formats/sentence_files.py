"""What sentence-transformers saves beside a model. Each setting is applied, or refused by name.

The lists of keys follow the loaders of its releases 5.7 and 6.3.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ortserve.app.errors import UserError
from ortserve.app.formats.files import inside, read_json
from ortserve.app.formats.manifest import Pooling
from ortserve.app.formats.saved import SavedSettings, Unfit

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# The output of an export that includes every module.
POOLED = "sentence_embedding"
_LIBRARY = "sentence_transformers."
# The first is today's name, and the loader still tries the others in this order.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_MODEL_KEYS = {
    *("model_type", "prompts", "default_prompt_name", "truncate_dim"),
    # These change no vector and no logit.
    *("__version__", "similarity_fn_name", "requirements", "keep_in_fp32_modules", "activation_fn"),
}
_TRANSFORMER_KEYS = {
    *("max_seq_length", "do_lower_case", "tokenizer_args", "processor_kwargs", "processing_kwargs"),
    *("transformer_task", "modality_config", "module_output_name", "unpad_inputs", "backend"),
}
_WEIGHT_SECTIONS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
# How PyTorch is to load the weights, which means nothing to an exported graph.
_LOADING_KEYS = {
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"),
    *("use_safetensors", "device_map", "low_cpu_mem_usage"),
}
_POOLING_KEYS = {"embedding_dimension", "word_embedding_dimension", "include_prompt"}
_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "cls": "first_token",
    "cls_token": "first_token",
    "lasttoken": "last_token",
}


class Origin(NamedTuple):
    """The original of an ONNX copy: its Hub name, and a folder with its settings."""

    name: str
    folder: Path


class SentenceFiles:
    def __init__(self, folder: Path, origin: Origin | None = None) -> None:
        """A file that the folder lacks is taken from its origin."""
        self._folder, self.origin = folder, origin
        listing, self.modules_name = self._find([MODULES])
        self._modules = _modules(listing)
        # In order. Dropout does nothing once a model is trained.
        self.modules = [kind for kind, _ in self._modules if kind != "Dropout"]
        self.model = self._read(MODEL_CONFIG)
        pooling = "SpladePooling" if "SpladePooling" in self.modules else "Pooling"
        self.pooling = self._read(self._place(pooling, "1_Pooling", "config.json"))
        self.normalize = self._read(self._place("Normalize", "2_Normalize", "config.json"))
        names = [f"sentence_{family}_config.json" for family in _FAMILIES]
        self.transformer = self._read(*(self._place("Transformer", "", n) for n in names), *names)

    def digest(self) -> str:
        saved = (self.model, self.pooling, self.normalize, self.transformer)
        text = json.dumps([self.modules, *(each.values for each in saved)], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def paths(self) -> list[Path]:
        """Those that modules.json may place anywhere in the folder."""
        return [each.path for each in (self.pooling, self.normalize, self.transformer)]

    def check(self, model_type: str, transformer_task: str, output: str) -> list[str]:
        """Raises Unfit for a setting that cannot be applied, and returns warnings.

        The arguments are what the files must say, if anything. The next module is given `output`.
        """
        if self.model.get("model_type") not in (None, model_type):
            raise self.model.refusal("model_type")
        transformer = self.transformer
        transformer.check(applied={*_TRANSFORMER_KEYS, *_WEIGHT_SECTIONS})
        for section in _WEIGHT_SECTIONS:
            transformer.section(section).check(harmless=_LOADING_KEYS)
        if transformer.get("transformer_task") not in (None, transformer_task):
            raise transformer.refusal("transformer_task")
        modalities = transformer.section("modality_config")
        # With this, even plain text is put through the chat template.
        if modalities.get("message"):
            raise Unfit(f"{transformer.name} has a chat template applied: modality_config.message")
        text = modalities.section("text")
        for key, usual in (("method", "forward"), ("method_output_name", output)):
            if text.values and text.get(key) not in (usual, [usual]):
                raise text.refusal(key)
        # The library ignores these too, but a later release of it may not.
        unknown = self.model.others(_MODEL_KEYS)
        return [f"{self.model.name}: {key} is not known, and is not applied" for key in unknown]

    def call_length(self) -> float | None:
        """The length that the tokenizer is called with. No other argument can be applied."""
        calls = self.transformer.section("processing_kwargs")
        length = None
        for arguments in (calls.section("text"), calls.section("common")):
            arguments.check(
                {"max_length", "truncation"}, harmless={"padding", "pad_to_multiple_of"}
            )
            if arguments.get("truncation") not in (None, True, "longest_first"):
                raise arguments.refusal("truncation")
            length = arguments.number("max_length") or length
        return length

    def tokenizer_arguments(self) -> SavedSettings:
        """What overrides tokenizer_config.json."""
        old = self.transformer.section("tokenizer_args")
        return old if old.values else self.transformer.section("processor_kwargs")

    def pooling_mode(self) -> Pooling | None:
        """None where no file gives one."""
        config, prefix = self.pooling, "pooling_mode_"
        if not config.values:
            return None
        flags = [key for key in config.values if key.startswith(prefix)]
        config.check(applied={*_POOLING_KEYS, "pooling_mode", *flags})
        flagged = [key.removeprefix(prefix) for key in flags if config.flag(key)]
        stated = config.get("pooling_mode") or flagged or "mean"
        mode = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
        if mode not in _POOLINGS:
            raise Unfit(f"its pooling, {mode!r}, is none of mean, max, cls and lasttoken")
        return _POOLINGS[mode]

    def check_modules(self, usual: list[str], advice: str = "") -> None:
        """Raises Unfit unless the modules are among the usual ones, in their order."""
        for kind in self.modules:
            if kind not in usual:
                raise Unfit(f"its {kind} module is not part of the graph{advice}")
        if self.modules != [kind for kind in usual if kind in self.modules]:
            raise Unfit(f"{MODULES} has the unusual order {', '.join(self.modules)}{advice}")
        for key in ("module_input_name", "module_output_name"):
            if self.normalize.get(key) not in (None, "sentence_embedding"):
                raise Unfit(f"its Normalize module has the {key} {self.normalize.get(key)!r}")

    def _place(self, module: str, default: str, name: str) -> str:
        folder = dict(self._modules).get(module, default) or "."
        path = inside(self._folder, f"{folder}/{name}", f"{self._folder / MODULES}: path")
        return path.relative_to(self._folder).as_posix()

    def _find(self, names: Sequence[str]) -> tuple[Path, str]:
        """The first of these files that exists, and what to call it."""
        found = [(self._folder / name, name) for name in names]
        if self.origin:
            found += [(self.origin.folder / n, f"{self.origin.name}/{n}") for n in names]
        return next((each for each in found if each[0].is_file()), found[0])

    def _read(self, *names: str) -> SavedSettings:
        path, name = self._find(names)
        settings = SavedSettings(path)
        settings.name = name
        return settings


def _modules(path: Path) -> list[tuple[str, str]]:
    """Each module's class and folder. A model's own class keeps its full name, so is unknown."""
    try:
        return [
            (kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind, str(module["path"]))
            for module in read_json(path, list)
            for kind in [module["type"]]
        ]
    except (TypeError, KeyError, AttributeError):
        raise UserError(f"{path}: every module needs a type and a path") from None
