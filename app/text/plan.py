"""Reads how a transformer's texts are to be tokenised, from its Hugging Face files."""

from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats import text_report
from ortserve.app.formats.folder import TASK_FILES, matching
from ortserve.app.formats.manifest import FILENAME, Manifest
from ortserve.app.formats.outline import outline
from ortserve.app.formats.saved import SavedSettings, Unfit
from ortserve.app.formats.sentence_files import MODULES, SentenceFiles
from ortserve.app.formats.tokenizer_files import TOKENIZER, tokenizer_config, tokenizer_options
from ortserve.app.task_api.task import TaskPlan
from ortserve.workers.ipc.traits import Finding

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
CACHE_SWITCH = "use_cache_branch"
_TEMPLATE = "chat_template.jinja"
_DEFAULT_LENGTH = 512
# Tokenizers with no limit state 1e30.
_LONGEST_REAL_LIMIT = 1 << 20
# These number their positions from the padding token's id plus one.
_OFFSET_POSITIONS = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "mpnet"),
    *("data2vec-text", "ibert", "longformer", "luke", "xmod"),
}


def is_cache_input(name: str) -> bool:
    """Of a decoder that was exported for generation. A whole text is run with an empty cache."""
    return name.startswith("past_key_values.") or name == CACHE_SWITCH


def text_settings_files(folder: Path) -> list[Path]:
    return [*matching(folder, TASK_FILES), *filter(Path.is_file, SentenceFiles(folder).paths())]


class TextPlanner:
    """A task's subclass adds `_plan_outputs`."""

    # What sentence-transformers' files must say, if anything: see `SentenceFiles.check`.
    kind: tuple[str, str, str]
    # Whether a row may be two texts, which token types then tell apart.
    takes_pairs = False

    def __init__(self, folder: Path, graph: Path, manifest: Manifest) -> None:
        if not (folder / TOKENIZER).is_file():
            raise Unfit(f"there is no {TOKENIZER} beside it; `ortserve export` writes one")
        self._folder, self._graph, self._manifest = folder, outline(graph), manifest
        self._plan = TaskPlan()
        self._options = self._plan.options
        self._config = SavedSettings(folder / "config.json")
        self._files = self._read_files()
        self._tokenizer = tokenizer_config(folder, self._files)

    def plan(self) -> TaskPlan:
        self._check_inputs()
        self._plan.warnings += tuple(self._files.check(*self.kind))
        self._plan_outputs()
        self._plan_length()
        self._plan_tokens()
        self._plan_prompts()
        return self._plan

    def _read_files(self) -> SentenceFiles:
        return SentenceFiles(self._folder)

    def _plan_outputs(self) -> None:
        raise NotImplementedError

    def _say(self, question: str, answer: object, source: str) -> None:
        self._plan.report.append(Finding(question, str(answer), source))

    def _check_inputs(self) -> None:
        needed = (name for name in self._graph.inputs if not is_cache_input(name))
        if others := [name for name in needed if name not in TOKEN_INPUTS]:
            raise Unfit(f"a tokenizer cannot supply its input {others[0]!r}")
        for name in ("input_ids", "attention_mask"):
            if name not in self._graph.inputs:
                raise Unfit(f"it has no input {name!r}")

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
        return min(found, key=lambda pair: pair[0])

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
        if "token_type_ids" not in self._graph.inputs or not self.takes_pairs:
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
            self._say(text_report.PROMPT, repr(prompt), f"default_prompt_name in {model.name}")


def _has_table(config: SavedSettings) -> bool:
    """Rotary and relative positions go on past max_position_embeddings."""
    rotary = any("rope" in key or "rotary" in key for key in config.others(()))
    return not rotary and config.get("position_embedding_type") in (None, "absolute")


def _limit(value: float | None) -> int:
    return int(value) if value and 2 < value <= _LONGEST_REAL_LIMIT else 0
