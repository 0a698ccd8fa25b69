"""The entries of a pipeline's folder: its own models, then the pipeline."""

from pathlib import Path

from msgspec.structs import replace

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry, Port
from ortserve.app.formats.files import existing
from ortserve.app.formats.folder import PIPELINE, graph_entry, label_files, onnx_files
from ortserve.app.formats.manifest import FILENAME, Manifest, ModelSection, TensorSection
from ortserve.app.formats.samples import with_real_inputs
from ortserve.workers.ipc.load_spec import Precision


def read_pipeline(
    name: str, folder: Path, manifest: Manifest, precision: Precision
) -> list[ModelEntry]:
    where = folder / FILENAME
    existing(folder, PIPELINE, f"{where}: the task pipeline")
    if misplaced := manifest.model_fields_set & ModelSection.model_fields.keys() - {"labels"}:
        raise UserError(f"{where}: in a pipeline, {min(misplaced)} belongs under models.<stem>")
    if bool(manifest.inputs) != bool(manifest.outputs):
        raise UserError(f"{where}: declare both inputs and outputs, or neither")
    files = {path.stem: path for path in reversed(onnx_files(folder))}
    for stem, section in manifest.models.items():
        if section.file or stem not in files:
            path = existing(folder, section.file or f"{stem}.onnx", f"{where}: models.{stem}")
            files = {s: p for s, p in files.items() if p != path or s in manifest.models}
            files[stem] = path
    owned = []
    for stem, path in sorted(files.items()):
        section = manifest.models.get(stem, ModelSection())
        entry = graph_entry(f"{name}/{stem}", path, folder, section, precision)
        owned.append(with_real_inputs(entry, folder, section.samples))
    pipeline = ModelEntry(
        name=name,
        task="pipeline",
        folder=str(folder),
        load_spec=None,
        inputs=_ports(manifest.inputs, f"{where}: inputs"),
        outputs=_ports(manifest.outputs, f"{where}: outputs"),
        labels=label_files(folder, manifest),
    )
    return [*(replace(entry, owner=name) for entry in owned), pipeline]


def _ports(tensors: list[TensorSection], setting: str) -> tuple[Port, ...]:
    names = [tensor.name for tensor in tensors]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{setting} lists {repeated[0]!r} twice")
    return tuple(Port(name=t.name, datatype=t.datatype, shape=tuple(t.shape)) for t in tensors)
