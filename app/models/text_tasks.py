"""Recognises embedding and reranking models by their Hugging Face files and their graph."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.errors import UserError
from app.models.entry import Task
from app.models.files import inside, read_json
from app.models.manifest import Manifest, Pooling
from app.models.outline import Outline, outline
from workers.recipe import Reduction

EMBEDDING = "ortserve:embedding"
# The output of an export that includes every sentence-transformers module.
_POOLED = "sentence_embedding"
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_DEFAULT_LENGTH = 512
# Tokenizers with no limit state 1e30.
_LONGEST_REAL_LIMIT = 1 << 20
# These number their positions from 2.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet"}
_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "cls": "first_token",
    "cls_token": "first_token",
    "lasttoken": "last_token",
}


@dataclass(frozen=True)
class TaskPlan:
    task: Task = "tensors"
    options: dict[str, Any] = field(default_factory=dict)
    reductions: tuple[Reduction, ...] = ()
    warnings: tuple[str, ...] = ()


class _Unfit(Exception):
    """The task cannot be served with the answers that the original model gives."""


def plan_text_task(folder: Path, model: Path, manifest: Manifest) -> TaskPlan:
    """A task that was only guessed falls back to plain tensors; one that was stated fails."""
    task = manifest.task or _guess(folder, manifest)
    if task not in ("embeddings", "rerank"):
        return TaskPlan()
    try:
        if not (folder / "tokenizer.json").is_file():
            raise _Unfit("there is no tokenizer.json beside it")
        graph = outline(model)
        _check_inputs(graph)
        if task == "rerank":
            return TaskPlan(task, {"max_length": _max_length(folder, manifest)})
        return _plan_embeddings(folder, graph, manifest)
    except _Unfit as reason:
        if manifest.task:
            raise UserError(f"{model} cannot serve the task {task}: {reason}") from None
        return TaskPlan(warnings=(f"/v1/{task} is not served, only its tensors: {reason}",))


def _guess(folder: Path, manifest: Manifest) -> Task:
    if not (folder / "tokenizer.json").is_file():
        return "tensors"
    config = read_json(folder / "config.json")
    listed = config.get("architectures")
    architecture = str(listed[0]) if listed and isinstance(listed, list) else ""
    if architecture.endswith("ForSequenceClassification"):
        labels = len(_section(config, "id2label", folder / "config.json")) or config.get(
            "num_labels"
        )
        return "rerank" if labels == 1 else "tensors"
    bare = architecture.endswith("Model") and "Head" not in architecture
    encoder = bare and not config.get("is_encoder_decoder")
    described = any((folder / name).exists() for name in ("modules.json", "1_Pooling"))
    return "embeddings" if encoder or described or manifest.pooling else "tensors"


def _check_inputs(graph: Outline) -> None:
    if others := [name for name in graph.inputs if name not in TOKEN_INPUTS]:
        raise _Unfit(f"a tokenizer cannot supply its input {others[0]!r}")
    for name in ("input_ids", "attention_mask"):
        if name not in graph.inputs:
            raise _Unfit(f"it has no input {name!r}")


def _plan_embeddings(folder: Path, graph: Outline, manifest: Manifest) -> TaskPlan:
    modules = _modules(folder)
    normalize = "Normalize" in modules or not modules
    options = {
        "output": EMBEDDING,
        "normalize": normalize if manifest.normalize is None else manifest.normalize,
        "max_length": _max_length(folder, manifest),
        "lowercase": bool(read_json(folder / "sentence_bert_config.json").get("do_lower_case")),
    }
    if prompt := _default_prompt(folder):
        raise _Unfit(f"it puts the prompt {prompt!r} before every text")
    try:
        if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise _Unfit(
                f"its {others[0]} module is not part of the graph; "
                f"export the whole model, so that it has the output {_POOLED!r}"
            )
        pooling = Reduction(
            name=EMBEDDING,
            source=_token_output(graph),
            kind=manifest.pooling or _pooling(folder, modules),
            axes=(1,),
            mask="attention_mask",
            normalize=bool(options["normalize"]),
            keep_source=True,
            internal=True,
        )
    except _Unfit:
        if _POOLED not in graph.outputs or manifest.pooling or manifest.normalize is not None:
            raise
        as_exported = {"output": _POOLED, "normalize": "Normalize" in modules}
        return TaskPlan("embeddings", options | as_exported)
    return TaskPlan("embeddings", options, (pooling,))


def _modules(folder: Path) -> dict[str, str]:
    """The folder of each sentence-transformers module, by the name of its class."""
    path = folder / "modules.json"
    try:
        return {m["type"].rpartition(".")[2]: str(m["path"]) for m in read_json(path, list)}
    except (TypeError, KeyError, AttributeError):
        raise UserError(f"{path}: every module needs a type and a path") from None


def _pooling(folder: Path, modules: dict[str, str]) -> Pooling:
    relative = f"{modules.get('Pooling', '1_Pooling') or '.'}/config.json"
    config = read_json(inside(folder, relative, f"{folder / 'modules.json'}: path"))
    if not config:
        if "Pooling" in modules:
            raise _Unfit(f"{relative} is missing; state `pooling` in model.yaml")
        return "mean"
    prefix = "pooling_mode_"
    flagged = [k.removeprefix(prefix) for k, on in config.items() if k.startswith(prefix) and on]
    stated = config.get("pooling_mode") or flagged
    mode = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in _POOLINGS:
        raise _Unfit(f"its pooling, {mode!r}, is none of mean, max, cls and lasttoken")
    return _POOLINGS[mode]


def _token_output(graph: Outline) -> str:
    usual = [name for name in ("last_hidden_state", "token_embeddings") if name in graph.outputs]
    shaped = [name for name, rank in graph.outputs.items() if rank == 3 and name != "logits"]
    if not (candidates := usual + shaped):
        raise _Unfit("no output holds a vector for each token")
    return candidates[0]


def _default_prompt(folder: Path) -> str:
    path = folder / "config_sentence_transformers.json"
    config = read_json(path)
    return str(_section(config, "prompts", path).get(str(config.get("default_prompt_name"))) or "")


def _section(config: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise UserError(f"{path}: {key} must be a JSON object")
    return section


def _max_length(folder: Path, manifest: Manifest) -> int:
    if manifest.max_length:
        return manifest.max_length
    config = read_json(folder / "config.json")
    positions = _limit(config.get("max_position_embeddings"))
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= 2
    stated = _limit(read_json(folder / "sentence_bert_config.json").get("max_seq_length"))
    stated = stated or _limit(read_json(folder / "tokenizer_config.json").get("model_max_length"))
    return min(filter(None, (stated, positions)), default=_DEFAULT_LENGTH)


def _limit(value: object) -> int | None:
    if isinstance(value, int | float) and 2 < value <= _LONGEST_REAL_LIMIT:
        return int(value)
    return None
