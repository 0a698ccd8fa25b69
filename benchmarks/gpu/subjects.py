"""The models that the GPU benchmarks serve, and how thoroughly they are measured."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from benchmarks.exports import write_companions, write_export
from benchmarks.networks import minilm, resnet50
from ortserve.workers.ipc.load_spec import Reduction
from ortserve.workers.reductions import append_reductions
from tests.graphs import save


@dataclass(frozen=True)
class Effort:
    precisions: tuple[str, ...]
    rounds: int
    seconds: float
    # Of load before a convolutional model is measured, for the form that comes in late.
    settling: float
    # Whether bare ONNX Runtime, plain FastAPI and requests of one row are measured too.
    thorough: bool = True


FULL = Effort(("fp32", "fp16"), rounds=3, seconds=2, settling=40)
SHORT = Effort(("fp16",), rounds=1, seconds=2, settling=28, thorough=False)
REHEARSAL = Effort(("fp32",), rounds=1, seconds=1, settling=0)


@dataclass(frozen=True)
class Models:
    resnet: Path
    # The same network with its shapes fixed, as a graph that was written to suit the server.
    fixed_resnet: Path
    side: int
    # MiniLM with its mean pooling in the graph.
    pooled: Path
    # With their tokenizers, by title.
    embedders: dict[str, Path]


def write_models(root, small):
    fixed = root / "fixed/model.onnx"
    if small:
        resnet50(fixed, side=32, width=2)
        encoder = minilm(root / "minilm/model.onnx", layers=1, hidden=12, positions=32)
        write_companions("minilm", encoder.parent)
        resnet, embedders = write_export("vit", root), {"MiniLM": encoder}
    else:
        resnet50(fixed)
        resnet = write_export("resnet", root)
        embedders = {"MiniLM": write_export("minilm", root), "e5-small": write_export("e5", root)}
    mean = Reduction(
        name="embedding", source="last_hidden_state", kind="mean", axes=(1,), mask="attention_mask"
    )
    pooled = append_reductions(onnx.load(embedders["MiniLM"]), [mean])
    return Models(
        resnet, fixed, 32 if small else 224, save(pooled, root / "pooled/model.onnx"), embedders
    )
