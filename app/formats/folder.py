"""Where a model's files lie in its folder, and the entry of one graph among them."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from msgspec import convert

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import LabelFile, ModelEntry
from ortserve.app.formats.files import existing, inside, visible
from ortserve.app.formats.images import image_shape
from ortserve.app.formats.labels import read_labels
from ortserve.app.formats.manifest import FILENAME, ModelSection, read_manifest
from ortserve.app.formats.outline import check_complete, weight_files
from ortserve.workers.ipc.load_spec import Declared, LoadSpec, Precision, Reduction

PIPELINE = "pipeline.py"
ENCODER, DECODER = "encoder_model", "decoder_model_merged"
# What sentence-transformers saves, and all that a task may read beside a model, as glob patterns.
SENTENCE_FILES = (
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "*_Transformer/sentence_*_config.json",
    "*_Pooling/config.json",
    "*_SpladePooling/config.json",
    "*_Normalize/config.json",
)
TASK_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "preprocessor_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    *SENTENCE_FILES,
)


def onnx_files(folder: Path) -> list[Path]:
    """ONNX Runtime's converter leaves .ort files beside their originals, which then count."""
    for patterns in (("*.onnx", "onnx/*.onnx"), ("*.ort",)):
        if found := [p for each in patterns for p in visible(folder, each) if not p.is_dir()]:
            return found
    return []


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in visible(folder, pattern)]


def task_folder(model: Path) -> Path:
    """Hugging Face keeps the graphs in onnx/, one level below the files that describe them."""
    folder = model.parent
    nested = folder.name == "onnx" and not (folder / "tokenizer.json").exists()
    return folder.parent if nested else folder


def decoder_beside(encoder: Path) -> Path | None:
    """Where this is the encoder of an encoder-decoder export."""
    names = (encoder.name.replace(ENCODER, stem) for stem in (DECODER, "decoder_model"))
    found = (path for path in map(encoder.with_name, names) if path != encoder and path.is_file())
    return next(found, None)


def watched_files(path: Path) -> list[Path]:
    """What a file's or a folder's entries depend on. A log written beside them is not included."""
    folder = path if path.is_dir() else task_folder(path)
    models = onnx_files(folder) if path.is_dir() else [path]
    found = matching(folder, (FILENAME, *TASK_FILES))
    if (path / PIPELINE).exists():
        found += code_files(folder)
    # Broken files are for `read` to report.
    with contextlib.suppress(UserError):
        manifest = read_manifest(folder)
        for section in (manifest, *manifest.models.values()):
            models += [folder / section.file] if section.file and path.is_dir() else []
            found += [folder / name for name in (section.sample, *section.labels.values()) if name]
            if section.samples:
                samples = inside(folder, section.samples, "samples")
                found += [samples, *sorted(samples.rglob("*"))]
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


def graph_entry(
    name: str, model: Path, folder: Path, section: ModelSection, precision: Precision
) -> ModelEntry:
    check_complete(model)
    sample = section.sample and existing(folder, section.sample, f"{folder / FILENAME}: sample")
    load_spec = LoadSpec(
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
        load_spec=load_spec,
        devices=tuple(section.devices),
        labels=label_files(folder, section),
    )


def label_files(folder: Path, section: ModelSection) -> dict[str, LabelFile]:
    setting = f"{folder / FILENAME}: labels"
    return {output: read_labels(folder, file, setting) for output, file in section.labels.items()}
