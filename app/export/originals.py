"""Loads a model as its own library does, with what it takes to export and to check it."""

from pathlib import Path
from typing import Any, Protocol

import torch
import transformers

from ortserve.app.errors import UserError
from ortserve.app.export import backbones
from ortserve.app.export.source import Source
from ortserve.app.formats.entry import ModelEntry
from ortserve.workers.ipc.tensors import Tensors

# No code comes from a repository: neither the model's own, nor an attention kernel that it names.
SAFELY = {"trust_remote_code": False, "local_files_only": True}
LOADING = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}
# By task: transformers' class, and the outputs to keep.
HEADS = {
    "rerank": ("AutoModelForSequenceClassification", ("logits",)),
    "text-classification": ("AutoModelForSequenceClassification", ("logits",)),
    "zero-shot-classification": ("AutoModelForSequenceClassification", ("logits",)),
    "fill-mask": ("AutoModelForMaskedLM", ("logits",)),
    "sparse-embeddings": ("AutoModelForMaskedLM", ("logits",)),
    "token-classification": ("AutoModelForTokenClassification", ("logits",)),
    "question-answering": ("AutoModelForQuestionAnswering", ("start_logits", "end_logits")),
    "image-classification": ("AutoModelForImageClassification", ("logits",)),
    "image-embeddings": ("AutoModel", ("pooler_output",)),
    "object-detection": ("AutoModelForObjectDetection", ("logits", "pred_boxes")),
}
# Their outputs have an entry for each token.
BY_TOKEN = ("token-classification", "question-answering", "fill-mask", "sparse-embeddings")

Axes = dict[int, str]


class Graph(torch.nn.Module):  # type: ignore[misc]
    """One ONNX file to write: a network, called with named tensors and giving named tensors."""

    def __init__(
        self,
        network: Any,
        inputs: dict[str, Any],
        axes: dict[str, Axes],
        outputs: tuple[str, ...],
        file: str = "model.onnx",
    ) -> None:
        """`inputs` are examples to trace. `axes` names the free ones of every input and output."""
        super().__init__()
        self.network, self.inputs, self.axes = network, inputs, axes
        self.outputs, self.file = outputs, file
        self.eval()

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        result = self.call(dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)

    def call(self, inputs: dict[str, Any]) -> Any:
        return self.network(**inputs)


class Original(Protocol):
    task: str
    graphs: list[Graph]

    def save_settings(self, folder: Path) -> dict[str, Any]:
        """Writes every file that the task reads, and gives any further keys of model.yaml."""

    def cases(self, entry: ModelEntry) -> list[tuple[Tensors, Tensors]]:
        """Inputs as the server would make them, each with the outputs that the original gives."""


class Differs(Exception):
    """The export would not answer as the original does."""


class Untrained(UserError):
    """Some of the network's weights are not among those saved."""


def load_network(source: Source, kind: Any, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """`unused` starts the names of any weights that may be missing."""
    config = options.pop("config", None)
    config = config or transformers.AutoConfig.from_pretrained(source.network, **SAFELY)
    options |= backbones.replace_timm_resnet(config)
    config.use_cache = False
    network, report = kind.from_pretrained(
        source.network, config=config, output_loading_info=True, **SAFELY, **LOADING, **options
    )
    # transformers would fill them with random numbers.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise Untrained(
            f"{source.name} was not trained as a {type(network).__name__}: it has no weights for "
            f"{', '.join(missing[:4])}{', ...' * (len(missing) > 4)}"
        )
    network.config.architectures = [type(network).__name__]
    return network.eval()


def answers(graph: Graph, inputs: Any) -> Tensors:
    with torch.no_grad():
        result = graph.call(dict(inputs))
    return {name: result[name].numpy() for name in graph.outputs}


def summary(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:400] or type(error).__name__
