"""Writes an original's graphs, and holds them to its answers as the server would load them."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import yaml

from ortserve.app.catalogue.reading import read_folder
from ortserve.app.errors import UserError
from ortserve.app.export.originals import BY_TOKEN, Differs, Graph, Original, answers, summary
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.manifest import FILENAME
from ortserve.app.machine.cores import read_cores
from ortserve.workers.ipc import errands
from ortserve.workers.ipc.tensors import Tensors

_OPSET = 18
# Of an output's largest value, or of 1 where that is smaller.
_TOLERANCE = 1e-3


def write_checked(original: Original, folder: Path, say: Callable[[str], None]) -> None:
    """Tracing is several times as fast. Where it fails, or fixes a shape, torch.export may not."""
    manifest = {"task": original.task, **original.save_settings(folder)}
    (folder / FILENAME).write_text(yaml.safe_dump(manifest, sort_keys=False))
    failures = []
    for way in ("tracing", "torch.export"):
        try:
            say(f"Exporting by {way}")
            for graph in original.graphs:
                _write(graph, folder, dynamo=way == "torch.export")
            say("Checking its answers against the original's")
            entries = read_folder("export", folder, "fp32")
            worst = max(_check(entry, original.cases(entry)) for entry in entries)
        except UserError as error:
            raise UserError(str(error).replace(f"{folder}/", "")) from None
        except OSError:
            raise
        except Exception as error:  # The exporters' errors have no common base.
            failures.append(f"By {way}: {summary(error)}")
            say(f"The export by {way} failed: {summary(error)}")
        else:
            return say(f"They agree to {worst:.0e}")
    raise UserError(
        "no export gave the original's answers, so none was kept. " + ". ".join(failures)
    )


def _write(graph: Graph, folder: Path, *, dynamo: bool) -> None:
    shapes = tuple(graph.axes[name] for name in graph.inputs)
    free = {"dynamic_shapes": (shapes,)} if dynamo else {"dynamic_axes": graph.axes}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = f"{scratch}/{graph.file}"
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(
                graph,
                tuple(graph.inputs.values()),
                path,
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                opset_version=_OPSET,
                dynamo=dynamo,
                **free,
            )
        model = onnx.load(path)
    # Tracing loses an output's fixed sizes, and makes names up for them.
    examples = answers(graph, graph.inputs)
    for output in model.graph.output:
        sizes = enumerate(examples[output.name].shape)
        shape = [graph.axes[output.name].get(axis, size) for axis, size in sizes]
        kind = output.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shape))
    for node in model.graph.node:
        # Stack traces, with this machine's paths.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    # With external weights, rewritten graphs can share them, and no file outgrows protobuf's 2 GB.
    weights = folder / f"{graph.file}_data"
    weights.unlink(missing_ok=True)
    onnx.save(model, folder / graph.file, save_as_external_data=True, location=weights.name)
    if weights.exists():
        weights.chmod((folder / graph.file).stat().st_mode)


def _check(entry: ModelEntry, cases: list[tuple[Tensors, Tensors]]) -> float:
    """The largest difference. Raises Differs."""
    assert entry.load_spec
    runs = [(list(expected), feed) for feed, expected in cases]
    with errands.begin("outputs", entry.load_spec, read_cores().count, runs) as pipe:
        results = errands.answer(pipe)
    worst = 0.0
    for (feed, expected), result in zip(cases, results, strict=True):
        for (name, want), got in zip(expected.items(), result, strict=True):
            if got.shape != want.shape:
                raise Differs(f"{name} has the shape {got.shape}, and the original's {want.shape}")
            mask = feed.get("attention_mask")
            if mask is not None and entry.task in BY_TOKEN:
                got, want = got[mask == 1], want[mask == 1]
            difference = float(np.abs(got - want).max() / max(1, np.abs(want).max()))
            if not difference <= _TOLERANCE:
                raise Differs(f"{name} differs from the original's by {difference:.1e}")
            worst = max(worst, difference)
    return worst
