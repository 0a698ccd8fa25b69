"""Turns an ONNX file, or a folder with its model.yaml, into entries."""

import contextlib
from pathlib import Path
from typing import Literal

from msgspec import convert
from msgspec.structs import replace

from app.errors import UserError
from app.models.entry import LabelFile, ModelEntry, Port
from app.models.files import existing, read_json, visible
from app.models.images import image_shape
from app.models.labels import read_labels
from app.models.manifest import FILENAME, Manifest, ModelSection, TensorSection, read_manifest
from app.models.outline import check_complete, weight_files
from app.models.text_tasks import plan_text_task
from workers.recipe import Declared, Recipe, Reduction

Precision = Literal["fp32", "fp16"]

PIPELINE = "pipeline.py"
ENCODER, DECODER = "encoder_model", "decoder_model_merged"
# What a task may read beside a model, as glob patterns.
TASK_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "added_tokens.json",
    "chat_template.jinja",
    "*_Transformer/sentence_*_config.json",
    "*_Pooling/config.json",
    "*_Normalize/config.json",
)
# The keys of model.yaml that only some tasks have a use for.
_TASK_KEYS = {
    "pooling": ("embeddings",),
    "normalize": ("embeddings",),
    "max_length": ("embeddings", "rerank"),
    "prompts": ("embeddings", "rerank"),
    "inputs": ("pipeline",),
    "outputs": ("pipeline",),
    "models": ("pipeline",),
}
# Whisper has its own runner, and is neither studied nor extended.
_NOT_FOR_WHISPER = {
    *("sample", "independent_rows", "harmless_padding", "labels", "reductions"),
    *("shapes", "binding"),
}


def onnx_files(folder: Path) -> list[Path]:
    return [p for p in visible(folder, "*.onnx") + visible(folder, "onnx/*.onnx") if not p.is_dir()]


def task_folder(model: Path) -> Path:
    """Hugging Face keeps the graphs in onnx/, one level below the files that describe them."""
    folder = model.parent
    nested = folder.name == "onnx" and not (folder / "tokenizer.json").exists()
    return folder.parent if nested else folder


def is_whisper(folder: Path) -> bool:
    # A config.json that cannot be read may belong to some other program.
    with contextlib.suppress(UserError):
        return bool(read_json(folder / "config.json").get("model_type") == "whisper")
    return False


def read_folder(name: str, folder: Path, precision: Precision) -> list[ModelEntry]:
    manifest = read_manifest(folder)
    if _is_pipeline(folder, manifest):
        return _read_pipeline(name, folder, manifest, precision)
    if manifest.task == "transcription" or (not manifest.task and is_whisper(folder)):
        return [read_whisper(name, folder, manifest, precision)]
    model = _choose_file(folder, manifest)
    beside = folder if (folder / "tokenizer.json").exists() else task_folder(model)
    return [read_model(name, model, folder, manifest, precision, beside)]


def read_file(name: str, model: Path, precision: Precision) -> ModelEntry:
    """A file named by itself, under the model.yaml beside it if that speaks of this file."""
    beside = task_folder(model)
    folder = model.parent if (model.parent / FILENAME).exists() else beside
    manifest = read_manifest(folder)
    if _is_pipeline(folder, manifest):
        section = manifest.models.get(model.stem, ModelSection())
        manifest = Manifest(**dict(section))
    elif manifest.task == "transcription" or model not in _candidates(folder, manifest):
        manifest = Manifest()
    return read_model(name, model, folder, manifest, precision, beside)


def read_model(
    name: str, model: Path, folder: Path, manifest: Manifest, precision: Precision, beside: Path
) -> ModelEntry:
    """`folder` holds the model.yaml, and `beside` the files that tell the task."""
    entry = _graph_entry(name, model, folder, manifest, precision)
    plan = plan_text_task(beside, model, manifest)
    _refuse_unused_keys(folder, manifest, plan.task)
    assert entry.recipe
    return replace(
        entry,
        task=plan.task,
        folder=str(beside),
        recipe=replace(entry.recipe, reductions=entry.recipe.reductions + plan.reductions),
        task_options=plan.options,
        task_report=tuple(plan.report),
        warnings=plan.warnings,
    )


def read_whisper(name: str, folder: Path, manifest: Manifest, precision: Precision) -> ModelEntry:
    _refuse_unused_keys(folder, manifest, "transcription")
    if idle := manifest.model_fields_set & _NOT_FOR_WHISPER:
        raise UserError(f"{folder / FILENAME}: {min(idle)} does not apply to transcription")
    if manifest.file:
        encoder = existing(folder, manifest.file, f"{folder / FILENAME}: file")
    else:
        flat = folder / f"{ENCODER}.onnx"
        encoder = flat if flat.exists() else folder / "onnx" / flat.name
    decoder = encoder.with_name(encoder.name.replace(ENCODER, DECODER))
    if encoder == decoder or not (encoder.is_file() and decoder.is_file()):
        raise UserError(
            f"{folder}: transcription needs Whisper's {ENCODER}.onnx and {DECODER}.onnx, "
            "side by side in the folder or in its onnx/"
        )
    check_complete(decoder)
    entry = _graph_entry(name, encoder, folder, manifest, precision)
    assert entry.recipe
    companions = {"decoder": str(decoder), "folder": str(folder)}
    recipe = replace(entry.recipe, runner="whisper", companions=companions)
    return replace(entry, task="transcription", recipe=recipe)


def watched_files(path: Path) -> list[Path]:
    """What a file's or a folder's entries depend on. A log written beside them is not included."""
    folder = path if path.is_dir() else task_folder(path)
    models = onnx_files(folder) if path.is_dir() else [path]
    found = [p for pattern in (FILENAME, *TASK_FILES) for p in visible(folder, pattern)]
    if (path / PIPELINE).exists():
        found += code_files(folder)
    # Broken files are for `read` to report.
    with contextlib.suppress(UserError):
        manifest = read_manifest(folder)
        for section in (manifest, *manifest.models.values()):
            models += [folder / section.file] if section.file and path.is_dir() else []
            found += [folder / name for name in (section.sample, *section.labels.values()) if name]
    for model in models:
        with contextlib.suppress(UserError, OSError):
            found += [model.parent / name for name in weight_files(model)]
    return models + found


def code_files(folder: Path) -> list[Path]:
    """The modules that a pipeline may import from its folder."""
    found = visible(folder, "*.py") + visible(folder, "*/*.py")
    for package in visible(folder, "*/__init__.py"):
        found += visible(package.parent, "*/**/*.py")
    return found


def _is_pipeline(folder: Path, manifest: Manifest) -> bool:
    return manifest.task == "pipeline" or (not manifest.task and (folder / PIPELINE).is_file())


def _candidates(folder: Path, manifest: Manifest) -> list[Path]:
    if manifest.file:
        return [folder / manifest.file]
    files = onnx_files(folder)
    return [path for path in files if path.name == "model.onnx"][:1] or files


def _choose_file(folder: Path, manifest: Manifest) -> Path:
    if manifest.file:
        return existing(folder, manifest.file, f"{folder / FILENAME}: file")
    files = _candidates(folder, manifest)
    if not files:
        raise UserError(f"{folder} holds no .onnx file")
    if len(files) > 1:
        listed = ", ".join(str(path.relative_to(folder)) for path in files[:8])
        raise UserError(
            f"{folder} holds several models ({listed}). Name the files to serve, "
            f"or choose one with `file:` in {FILENAME}"
        )
    return files[0]


def _graph_entry(
    name: str, model: Path, folder: Path, section: ModelSection, precision: Precision
) -> ModelEntry:
    check_complete(model)
    sample = section.sample and existing(folder, section.sample, f"{folder / FILENAME}: sample")
    recipe = Recipe(
        name=name,
        path=str(model),
        declared=Declared(
            independent_rows=section.independent_rows,
            harmless_padding=section.harmless_padding,
            sample=str(sample) if sample else None,
            max_rows=section.max_rows,
            shapes={name: tuple(map(tuple, rows)) for name, rows in section.shapes.items()},
        ),
        reductions=tuple(convert(dict(stated), Reduction) for stated in section.reductions),
        precision=section.precision or precision,
        tf32=section.tf32,
        forms=section.forms,
        binding=section.binding,
        image_shape=image_shape(task_folder(model)),
    )
    return ModelEntry(
        name=name,
        folder=str(folder),
        recipe=recipe,
        devices=tuple(section.devices),
        labels=_labels(folder, section),
    )


def _labels(folder: Path, section: ModelSection) -> dict[str, LabelFile]:
    setting = f"{folder / FILENAME}: labels"
    return {output: read_labels(folder, file, setting) for output, file in section.labels.items()}


def _refuse_unused_keys(folder: Path, manifest: Manifest, task: str) -> None:
    for key, tasks in _TASK_KEYS.items():
        if key in manifest.model_fields_set and task not in tasks:
            raise UserError(
                f"{folder / FILENAME}: {key} applies only to the task {' or '.join(tasks)}, "
                f"and this model's is {task}"
            )


def _read_pipeline(
    name: str, folder: Path, manifest: Manifest, precision: Precision
) -> list[ModelEntry]:
    where = folder / FILENAME
    existing(folder, PIPELINE, f"{where}: the task pipeline")
    _refuse_unused_keys(folder, manifest, "pipeline")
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
    owned = [
        _graph_entry(
            f"{name}/{stem}", path, folder, manifest.models.get(stem, ModelSection()), precision
        )
        for stem, path in sorted(files.items())
    ]
    pipeline = ModelEntry(
        name=name,
        task="pipeline",
        folder=str(folder),
        recipe=None,
        inputs=_ports(manifest.inputs, f"{where}: inputs"),
        outputs=_ports(manifest.outputs, f"{where}: outputs"),
        labels=_labels(folder, manifest),
    )
    return [*(replace(entry, owner=name) for entry in owned), pipeline]


def _ports(tensors: list[TensorSection], setting: str) -> tuple[Port, ...]:
    names = [tensor.name for tensor in tensors]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{setting} lists {repeated[0]!r} twice")
    return tuple(Port(name=t.name, datatype=t.datatype, shape=tuple(t.shape)) for t in tensors)
