"""Recognises embedding and reranking models by their Hugging Face files and their graph."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.errors import UserError
from app.models import text_report
from app.models.entry import Task
from app.models.manifest import FILENAME, Manifest, Pooling
from app.models.outline import Outline, outline
from app.models.sentence_files import MODEL_CONFIG, MODULES, SentenceFiles, Settings, Unfit
from app.models.tokenizer_files import TOKENIZER, tokenizer_config, tokenizer_options
from workers.findings import Finding
from workers.recipe import Reduction

EMBEDDING = "ortserve:embedding"
# The output of an export that includes every sentence-transformers module.
POOLED = "sentence_embedding"
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
ACTIVATIONS = ("Identity", "Sigmoid", "Tanh")
_TEMPLATE = "chat_template.jinja"
_DEFAULT_LENGTH = 512
# Tokenizers with no limit state 1e30.
_LONGEST_REAL_LIMIT = 1 << 20
# These number their positions from the padding token's id plus one.
_OFFSET_POSITIONS = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "mpnet"),
    *("data2vec-text", "ibert", "longformer", "luke", "xmod"),
}


@dataclass
class TaskPlan:
    task: Task = "tensors"
    options: dict[str, Any] = field(default_factory=dict)
    reductions: tuple[Reduction, ...] = ()
    warnings: tuple[str, ...] = ()
    # Each setting that decides the answers, and where it comes from.
    report: list[Finding] = field(default_factory=list)


def plan_text_task(folder: Path, model: Path, manifest: Manifest) -> TaskPlan:
    """A task that was only guessed falls back to plain tensors; one that was stated fails."""
    task = manifest.task or _guess(folder, manifest)
    if task not in ("embeddings", "rerank"):
        return TaskPlan()
    try:
        if not (folder / TOKENIZER).is_file():
            raise Unfit(f"there is no {TOKENIZER} beside it")
        return _Planner(task, folder, outline(model), manifest).plan()
    except Unfit as reason:
        if manifest.task:
            raise UserError(f"{model} cannot serve the task {task}: {reason}") from None
        return TaskPlan(warnings=(f"/v1/{task} is not served, only its tensors: {reason}",))


def _guess(folder: Path, manifest: Manifest) -> Task:
    if not (folder / TOKENIZER).is_file():
        return "tensors"
    config = Settings(folder / "config.json")
    architecture = _architecture(config)
    if architecture.endswith("ForSequenceClassification"):
        labels = len(config.section("id2label").values) or config.get("num_labels")
        return "rerank" if labels == 1 else "tensors"
    bare = architecture.endswith("Model") and "Head" not in architecture
    encoder = bare and not config.get("is_encoder_decoder")
    described = any((folder / name).exists() for name in (MODULES, "1_Pooling"))
    return "embeddings" if encoder or described or manifest.pooling else "tensors"


def _architecture(config: Settings) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if listed and isinstance(listed, list) else ""


class _Planner:
    def __init__(self, task: Task, folder: Path, graph: Outline, manifest: Manifest) -> None:
        self._folder, self._graph, self._manifest = folder, graph, manifest
        self._files = SentenceFiles(folder)
        self._config = Settings(folder / "config.json")
        self._tokenizer = tokenizer_config(folder, self._files)
        self._plan = TaskPlan(task)
        self._options = self._plan.options

    def plan(self) -> TaskPlan:
        self._check_inputs()
        self._plan.warnings = tuple(self._files.check(self._plan.task))
        if self._plan.task == "rerank":
            self._plan_scores()
        else:
            self._plan_vectors()
        self._plan_length()
        self._plan_tokens()
        self._plan_prompts()
        return self._plan

    def _say(self, question: str, answer: object, source: str) -> None:
        self._plan.report.append(Finding(question, str(answer), source))

    def _check_inputs(self) -> None:
        if others := [name for name in self._graph.inputs if name not in TOKEN_INPUTS]:
            raise Unfit(f"a tokenizer cannot supply its input {others[0]!r}")
        for name in ("input_ids", "attention_mask"):
            if name not in self._graph.inputs:
                raise Unfit(f"it has no input {name!r}")

    def _plan_scores(self) -> None:
        self._files.check_modules(["Transformer"])
        places = (
            (self._files.model, "activation_fn"),
            (self._config.section("sentence_transformers"), "activation_fn"),
            (self._config, "sbert_ce_default_activation_function"),
        )
        activation, source = "Sigmoid", "assumed, as sentence-transformers does: no file names one"
        for settings, key in places:
            if named := settings.text(key):
                activation, source = named.rpartition(".")[2], f"{key} in {settings.name}"
                if activation not in ACTIVATIONS or not named.startswith("torch."):
                    raise settings.refusal(key)
                break
        self._options["activation"] = activation
        self._say(text_report.ACTIVATION, activation, source)

    def _plan_vectors(self) -> None:
        files, manifest = self._files, self._manifest
        normalize, source = "Normalize" in files.modules, MODULES
        if manifest.normalize is not None:
            normalize, source = manifest.normalize, f"normalize in {FILENAME}"
        elif not files.modules:
            normalize, source = True, f"assumed: there is no {MODULES}"
        self._options["normalize"] = normalize
        self._plan_pooling(normalize)
        self._say(text_report.NORMALIZE, "L2" if normalize else "none", source)
        if (width := files.model.number("truncate_dim")) is not None:
            if type(width) is not int or width < 1:
                raise UserError(f"{files.model.path}: truncate_dim must be a whole number above 0")
            self._options["truncate_dim"] = width
            self._say(text_report.WIDTH, f"the first {width}", f"truncate_dim in {MODEL_CONFIG}")

    def _plan_pooling(self, normalize: bool) -> None:
        files, manifest = self._files, self._manifest
        exported = POOLED in self._graph.outputs and not manifest.pooling
        if exported and not files.modules and not files.pooling.values:
            return self._use_exported()
        try:
            advice = f"; export the whole model, so that it has the output {POOLED!r}"
            files.check_modules(["Transformer", "Pooling", "Normalize"], advice)
            tokens = _token_output(self._graph)
            kind, source = self._pooling()
        except Unfit:
            if not exported or manifest.normalize is not None:
                raise
            return self._use_exported()
        pooling = Reduction(
            name=EMBEDDING,
            source=tokens,
            kind=kind,
            axes=(1,),
            mask="attention_mask",
            normalize=normalize,
            keep_source=True,
            internal=True,
        )
        self._options["output"], self._plan.reductions = EMBEDDING, (pooling,)
        return self._say(text_report.POOLING, kind, source)

    def _use_exported(self) -> None:
        if self._manifest.normalize is False:
            raise Unfit(f"{POOLED!r} may be normalised already; state `pooling` in {FILENAME} too")
        self._options["output"] = POOLED
        self._say(text_report.POOLING, "as exported", f"the graph's output {POOLED!r}")

    def _pooling(self) -> tuple[Pooling, str]:
        if self._manifest.pooling:
            return self._manifest.pooling, f"pooling in {FILENAME}"
        if mode := self._files.pooling_mode():
            return mode, self._files.pooling.name
        causal = _architecture(self._config).endswith("ForCausalLM")
        last = causal and self._config.get("is_causal") is not False
        return "last_token" if last else "mean", f"assumed: there is no {self._files.pooling.name}"

    def _plan_length(self) -> None:
        length, source = self._length()
        self._options["max_length"] = length
        self._say(text_report.LENGTH, length, source)

    def _length(self) -> tuple[int, str]:
        files, config = self._files, self._config
        called = files.call_length()
        if self._manifest.max_length:
            return self._manifest.max_length, f"max_length in {FILENAME}"
        positions = _limit(config.number("max_position_embeddings"))
        table = (positions - self._first_position(), "max_position_embeddings in config.json")
        own = {
            "max_length": called,
            "model_max_length": files.tokenizer_arguments().number("model_max_length"),
            "max_seq_length": files.transformer.number("max_seq_length"),
        }
        for key, value in own.items():
            if length := _limit(value):
                stated = length, f"{key} in {files.transformer.name}"
                return min(stated, table) if positions and _has_table(config) else stated
        found = [table] if positions else []
        key = "model_max_length" if "model_max_length" in self._tokenizer.values else "max_len"
        if length := _limit(self._tokenizer.number(key)):
            found.insert(0, (length, f"{key} in {self._tokenizer.name}"))
        if not found:
            return _DEFAULT_LENGTH, "assumed: no file gives one"
        length, source = min(found, key=lambda pair: pair[0])
        if self._plan.task == "embeddings" and not files.transformer.values:
            source = f"assumed from {source}: the original's {files.transformer.name} may say less"
        return length, source

    def _first_position(self) -> int:
        if self._config.get("model_type") not in _OFFSET_POSITIONS:
            return 0
        padding = self._config.number("pad_token_id")
        return 2 if padding is None else int(padding) + 1

    def _plan_tokens(self) -> None:
        templated = self._tokenizer.get("chat_template") or (self._folder / _TEMPLATE).exists()
        if templated and not self._files.modules and not self._manifest.task:
            raise Unfit(
                f"it has a chat_template, and no {MODULES} says whether texts go through it; "
                f"state the task in {FILENAME} to serve them as they are"
            )
        self._options["lowercase"] = bool(self._files.transformer.flag("do_lower_case"))
        changes = tokenizer_options(self._folder, self._tokenizer)
        if "token_type_ids" not in self._graph.inputs or self._plan.task != "rerank":
            changes.pop("no_token_types", None)
        if "position_ids" in self._graph.inputs and self._first_position():
            changes["first_position"] = self._first_position()
        if changes:
            self._options["tokenizer"] = changes

    def _plan_prompts(self) -> None:
        model = self._files.model
        saved = model.section("prompts")
        prompts = {name: saved.text(name) or "" for name in saved.values} | self._manifest.prompts
        if prompts:
            self._options["prompts"] = prompts
        unpooled = self._files.pooling.flag("include_prompt") is False
        if unpooled:
            self._options["pools_prompt"] = False
        if (default := model.text("default_prompt_name")) is None:
            return
        if default not in (*prompts, "query", "document"):
            raise UserError(f"{model.path}: default_prompt_name {default!r} is not among prompts")
        if prompt := prompts.get(default):
            if unpooled:
                raise self._files.pooling.refusal("include_prompt")
            self._options["prompt"] = prompt
            self._say(text_report.PROMPT, repr(prompt), f"default_prompt_name in {MODEL_CONFIG}")


def _token_output(graph: Outline) -> str:
    usual = [name for name in ("last_hidden_state", "token_embeddings") if name in graph.outputs]
    shaped = [name for name, rank in graph.outputs.items() if rank == 3 and name != "logits"]
    if not (candidates := usual + shaped):
        raise Unfit("no output holds a vector for each token")
    return candidates[0]


def _has_table(config: Settings) -> bool:
    """Rotary and relative positions go on past max_position_embeddings."""
    rotary = any("rope" in key or "rotary" in key for key in config.others(()))
    return not rotary and config.get("position_embedding_type") in (None, "absolute")


def _limit(value: float | None) -> int:
    return int(value) if value and 2 < value <= _LONGEST_REAL_LIMIT else 0
