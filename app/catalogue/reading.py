"""Turns an ONNX file, or a folder with its model.yaml, into entries, by asking the tasks."""

import contextlib
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from ortserve.app.errors import UserError
from ortserve.app.formats import folder as folders
from ortserve.app.formats.architectures import Clues, recognise, why_no_task
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.files import existing
from ortserve.app.formats.folder import (
    DECODER,
    decoder_beside,
    graph_entry,
    onnx_files,
    task_folder,
)
from ortserve.app.formats.manifest import FILENAME, Manifest, ModelSection, read_manifest
from ortserve.app.formats.saved import Unfit
from ortserve.app.task_api.task import FolderTask, Task, TaskPlan
from ortserve.app.tasks import all_tasks
from ortserve.app.tasks.tensors import PlainTensors
from ortserve.workers.ipc.load_spec import Precision


def folder_task(folder: Path, manifest: Manifest) -> type[FolderTask] | None:
    task = _task(folder, manifest)
    return task if issubclass(task, FolderTask) else None


def task_name(path: Path) -> str:
    """Of a file or a folder, with no model being read."""
    folder = path if path.is_dir() else task_folder(path)
    return _task(folder, read_manifest(folder)).name


def watched_files(path: Path) -> list[Path]:
    """What a file's or a folder's entries depend on, with the files that only its task knows."""
    found = folders.watched_files(path)
    folder = path if path.is_dir() else task_folder(path)
    # Broken files are for the reading to report.
    with contextlib.suppress(UserError):
        found += _task(folder, read_manifest(folder)).settings_files(folder)
    return found


def _task(folder: Path, manifest: Manifest, but: Collection[str] = ()) -> type[Task]:
    name = manifest.task or recognise(Clues(folder, manifest), but)
    return all_tasks().get(name or "", PlainTensors)


def read_folder(name: str, folder: Path, precision: Precision) -> list[ModelEntry]:
    manifest = read_manifest(folder)
    if task := folder_task(folder, manifest):
        _refuse_unused_keys(folder, manifest, task)
        return task.read_entries(name, folder, manifest, precision)
    model = _choose_file(folder, manifest)
    beside = folder if (folder / "tokenizer.json").exists() else task_folder(model)
    return [read_model(name, model, folder, manifest, precision, beside)]


def read_file(name: str, model: Path, precision: Precision) -> ModelEntry:
    """A file named by itself, under the model.yaml beside it if that speaks of this file."""
    beside = task_folder(model)
    folder = model.parent if (model.parent / FILENAME).exists() else beside
    manifest = read_manifest(folder)
    whole = folder_task(folder, manifest)
    if whole and (manifest.task or "models" in whole.keys):
        manifest = Manifest(**dict(manifest.models.get(model.stem, ModelSection())))
    elif model not in _candidates(folder, manifest):
        manifest = Manifest()
    return read_model(name, model, folder, manifest, precision, beside)


def read_model(
    name: str, model: Path, folder: Path, manifest: Manifest, precision: Precision, beside: Path
) -> ModelEntry:
    """`folder` holds the model.yaml, and `beside` the files that tell the task."""
    entry = graph_entry(name, model, folder, manifest, precision)
    task, plan = _plan(beside, model, manifest)
    _refuse_unused_keys(folder, manifest, task)
    return plan.applied(replace(entry, task=task.name, folder=str(beside)), folder, manifest)


def _plan(folder: Path, model: Path, manifest: Manifest) -> tuple[type[Task], TaskPlan]:
    """A task that was only recognised falls back to plain tensors; one that was stated fails."""
    # A graph of such a folder has been named by itself.
    whole = [name for name, task in all_tasks().items() if issubclass(task, FolderTask)]
    task = _task(folder, manifest, but=whole)
    if task is PlainTensors and not manifest.task and not folder_task(folder, manifest):
        clues = Clues(folder, manifest)
        if clues.architecture:
            return task, TaskPlan(warnings=(f"only its tensors are served: {why_no_task(clues)}",))
    try:
        return task, task.plan(folder, model, manifest)
    except (Unfit, UserError) as reason:
        if isinstance(reason, UserError) and (manifest.task or not task.optional):
            raise
        if manifest.task:
            raise UserError(f"{model} cannot serve the task {task.name}: {reason}") from None
        lost = task.endpoints[0].path if task.endpoints and not task.optional else task.name
        warning = f"{lost} is not served, only its tensors: {reason}"
        return PlainTensors, TaskPlan(warnings=(warning,))


def _candidates(folder: Path, manifest: Manifest) -> list[Path]:
    if manifest.file:
        return [folder / manifest.file]
    files = onnx_files(folder)
    main = [path for path in files if path.name == "model.onnx"]
    main += [path for path in files if decoder_beside(path)]
    main += [path for path in files if path.stem == DECODER]
    return main[:1] or files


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


def _refuse_unused_keys(folder: Path, manifest: Manifest, task: type[Task]) -> None:
    if manifest.traffic:
        raise UserError(
            f"{folder / FILENAME}: traffic is shared among versions, and this folder has none. "
            "Put the graphs in 1/model.onnx, 2/model.onnx and so on, and serve the folder"
        )
    for key in sorted(manifest.model_fields_set.difference(task.keys)):
        if users := [name for name, other in all_tasks().items() if key in other.keys]:
            raise UserError(
                f"{folder / FILENAME}: {key} applies only to the task {' or '.join(users)}, "
                f"and this model's is {task.name}"
            )
