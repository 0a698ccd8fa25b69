"""model.yaml: what an operator may state about a model.

A file that is valid today stays valid: keys are only ever added, and a change of meaning takes a
new `format`. `python -m ortserve.app.formats.manifest` prints the JSON Schema.
"""

import difflib
import json
import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from ortserve.app.errors import UserError
from ortserve.app.formats.files import read_text

FILENAME = "model.yaml"
FORMAT = 1
_TASKS = Path(__file__).parents[1] / "tasks"
# Each task's module within app/tasks, by its name. Not imported, since the tasks import this one.
TASK_MODULES = {
    module.name.rpartition(".")[2].replace("_", "-"): module.name
    for room, prefix in ((_TASKS, ""), (_TASKS / "triton", "triton."))
    for module in pkgutil.iter_modules([str(room)], prefix)
    if module.name != "triton"
}
TASK_NAMES = tuple(sorted(TASK_MODULES))
if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[TASK_NAMES]

Pooling = Literal["mean", "max", "first_token", "last_token"]
Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BF16", "BYTES",
]  # fmt: skip
Device = Annotated[str, Field(pattern=r"^(cpu|cuda|cuda:(0|[1-9][0-9]*))$")]
Text = Annotated[str, Field(min_length=1)]
Version = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,17})$")]
Count = Annotated[int, Field(ge=1, lt=1 << 31)]


class Section(BaseModel):
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, given: Any) -> Any:
        """A key whose entries are all commented out is as good as absent."""
        if not isinstance(given, dict):
            return {} if given is None else given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}


class ReductionSection(Section):
    """An output computed inside the graph, so that the large one stays on the device."""

    name: Text
    """The new output."""
    source: Text
    """The output that it is computed from."""
    kind: Literal["max", "argmax", "mean", "top_k", "first_token", "last_token"]
    axes: Annotated[list[Annotated[int, Field(ge=-64, lt=64)]], Field(min_length=1)] = [-1]
    """The axes to reduce."""
    k: Count = 1
    """How many values top_k keeps."""
    mask: Text | None = None
    """A [rows, length] input whose zeros mark the positions to leave out."""
    normalize: bool = False
    """Scale each vector of the result to length 1."""
    keep_source: bool = False
    """Go on serving the source too."""

    @model_validator(mode="after")
    def _refuse_idle_k(self) -> Self:
        if self.k != 1 and self.kind != "top_k":
            raise ValueError(f"k applies only to the kind top_k, and this one's is {self.kind}")
        return self


class TensorSection(Section):
    """A tensor that a pipeline takes or returns on /v2."""

    name: Text
    datatype: Datatype
    shape: list[Annotated[int, Field(ge=-1, lt=1 << 62)]]
    """-1 is a free dimension."""


class ModelSection(Section):
    """What can be stated about one ONNX model."""

    file: Text | None = None
    """The ONNX file, relative to the folder."""
    devices: list[Device] = []
    """Load only on these: cpu, cuda or cuda:N. By default, on every worker."""
    precision: Literal["fp32", "fp16", "int8"] | None = None
    """Takes the place of --precision."""
    samples: Text | None = None
    """Real inputs, as `ortserve predict` reads them. Faster forms are judged on them."""
    tf32: bool = True
    """Whether a GPU may use TF32 for float32 products."""
    forms: Literal["auto", "all", "none"] = "auto"
    """Which faster forms of the model to try. By default, those that usually gain on the device."""
    binding: bool = True
    """Whether a GPU takes batches through fixed buffers and CUDA graphs. False is plain run()."""
    shapes: dict[str, Annotated[list[list[Count]], Field(min_length=1, max_length=64)]] = {}
    """For each input, shapes of one row to prepare before readiness, such as [[3, 224, 224]]."""
    sample: Text | None = None
    """An .npz file of inputs, for a model that random inputs cannot run."""
    independent_rows: bool | None = None
    """Whether requests may be merged and split. By default a proof decides."""
    harmless_padding: bool | None = None
    """Whether rows of different lengths may share a batch. By default a proof decides."""
    max_rows: Count | None = None
    """The most rows in one batch."""
    labels: dict[str, Text] = {}
    """For each output, a text file whose line n names class n."""
    reductions: list[ReductionSection] = []

    @field_validator("shapes")
    @classmethod
    def _pair_shapes(cls, shapes: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        if len({len(listed) for listed in shapes.values()}) > 1:
            raise ValueError("list as many shapes for each input: the nth of each go together")
        return shapes


class Manifest(ModelSection):
    """What an operator may state about a model. Every key is optional."""

    model_config = ConfigDict(title="ortserve model.yaml")

    format: Literal[1] = 1
    """The version of this file's format."""
    name: Text | None = None
    """The name to serve it under. By default, the folder's."""
    task: TaskName | None = None
    """By default this is read from the files beside the model."""
    traffic: dict[Version, Annotated[float, Field(ge=0, le=1e9)]] = {}
    """Loads these versions, and shares among them the requests that name none."""
    pooling: Pooling | None = None
    """Embeddings: how tokens become one vector."""
    normalize: bool | None = None
    """Embeddings: whether vectors are scaled to length 1."""
    max_length: Count | None = None
    """Tasks that take text: the most tokens of one text or pair."""
    prompts: dict[str, str] = {}
    """Embeddings and reranking: by name, what a request may have put before its texts."""
    pixel_bytes: bool = False
    """Tasks that take images: normalise in the graph, whose input becomes the bytes `pixels`."""
    inputs: list[TensorSection] = []
    """A pipeline's input tensors."""
    outputs: list[TensorSection] = []
    """A pipeline's output tensors."""
    models: dict[str, ModelSection] = {}
    """A pipeline's own models, by the stem of their file."""

    @field_validator("traffic", mode="before")
    @classmethod
    def _read_shares(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for version, share in given.items():
            if not re.fullmatch(r"0|[1-9][0-9]{0,17}", str(version)) or share is None:
                raise ValueError("give each version's number and its share, as in {1: 80, 2: 20}")
        if given and all(share == 0 for share in given.values()):
            raise ValueError("some version must have a share above 0")
        return {str(version): share for version, share in given.items()}


def read_manifest(folder: Path) -> Manifest:
    """The folder's model.yaml, or the defaults where it has none."""
    path = folder / FILENAME
    if not path.exists():
        if (near_miss := path.with_suffix(".yml")).exists():
            raise UserError(f"{near_miss} would be ignored: rename it to {FILENAME}")
        return Manifest()
    document = _parse(path)
    if isinstance(version := document.get("format"), int) and version > FORMAT:
        raise UserError(f"{path} has format {version}, which needs a later release of ortserve")
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise UserError(f"{path}: {_explain(first)}") from None


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(schema | Manifest.model_json_schema(), indent=2) + "\n"


class _Loader(yaml.SafeLoader):
    """Refuses what PyYAML misreads in silence: a key given twice, and 010 or 1:30 as a number."""

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.tag.endswith(":int") and re.match(r"[-+]?0[0-9]|.*:", node.value):
            problem = f"write {node.value} in plain decimal, or in quotes if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _parse(path: Path) -> dict[Any, Any]:
    text = read_text(path)
    # Text copied from a web page has these, and YAML takes them for letters.
    if stray := re.search("^[^#'\"\n]*\N{NO-BREAK SPACE}", text, re.MULTILINE):
        number = text.count("\n", 0, stray.end()) + 1
        raise UserError(f"{path}, line {number}: replace the no-break space with a plain one")
    try:
        document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tab = "'\\t'" in str(error.problem)
        problem = "YAML allows no tabs here; use spaces" if tab else error.problem
        raise UserError(f"{path}{line}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold lines of `key: value`, with a space after the colon")
    return document


def _explain(fault: ErrorDetails) -> str:
    location = fault["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    if fault["type"] == "extra_forbidden":
        valid = _section_at(location[:-1]).model_fields
        (nearest,) = difflib.get_close_matches(str(location[-1]).lower(), valid, n=1, cutoff=0)
        return f"unknown key {key!r}; the nearest valid one is {nearest!r}"
    if fault["type"] == "missing":
        return f"the key {key!r} is missing"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}"
    given = fault["input"]
    shown = f"a {type(given).__name__}" if isinstance(given, list | dict) else repr(given)[:80]
    expected = {
        "string_pattern_mismatch": "should be cpu, cuda or cuda:N",
        "model_type": "should hold keys and values",
        "dict_type": "should hold keys and values",
        "list_type": "should be a list, such as [a, b]",
    }.get(fault["type"], fault["msg"].removeprefix("Input "))
    if fault["type"] == "invalid_key":
        return f"unknown key {shown}"
    return f"{key} {expected}, but is {shown}"


def _section_at(location: tuple[int | str, ...]) -> type[Section]:
    """Sections nest only in lists and maps, so a location alternates keys and positions."""
    section: type[Section] = Manifest
    for key in location[::2]:
        section = get_args(section.model_fields[str(key)].annotation)[-1]
    return section


if __name__ == "__main__":
    print(json_schema(), end="")
