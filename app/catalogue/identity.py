"""Every file that decides a model's answers, and whether they are still the ones that were loaded.

An entry records its files' stamps before any process reads them. A process that then finds the same
stamps after reading has read the same content as every other, and no weights need be hashed.
"""

from collections.abc import Iterable
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Files, ModelEntry, Stamps
from ortserve.app.formats.folder import PIPELINE, code_files, matching, watched_files
from ortserve.app.formats.manifest import FILENAME
from ortserve.app.formats.outline import weight_files
from ortserve.app.formats.stamps import changed
from ortserve.app.tasks import all_tasks
from ortserve.workers.ipc.weights import stamp

# What a pipeline's code may read. Not every file: logs, inputs and outputs may lie there too.
_CODE_AND_SETTINGS = (".py", ".json", ".yaml", ".yml", ".toml", ".txt")
_WEIGHTS = (".npy", ".npz", ".pkl", ".pickle", ".joblib", ".pt", ".safetensors", ".bin", ".model")


def stamp_files(entry: ModelEntry) -> Files:
    folder = Path(entry.folder)
    worker: list[Path] = []
    ingress: list[Path] = []
    if entry.load_spec is None and entry.triton:
        ingress = _code_of_version(folder)
    elif entry.load_spec is None:
        ingress = [folder / FILENAME, *code_files(folder)]
    else:
        worker = [path for graph in _graphs(entry).values() for path in with_weights(graph)]
        worker += map(Path, filter(None, [entry.load_spec.declared.sample]))
    task = all_tasks()[entry.task]
    worker += [folder / name for name in task.worker_files]
    ingress += [folder / name for name in task.ingress_files]
    every = _stamps(by_role(entry).values())
    return Files(worker=_stamps(worker), ingress=_stamps(ingress), every=every)


def is_stale_for_ingress(entry: ModelEntry) -> bool:
    """Whether an ingress that started now might read something else than the others did."""
    return bool(changed(entry.files.ingress)) or (entry.load_spec is None and not is_current(entry))


def is_current(entry: ModelEntry) -> bool:
    """Whether no file has changed, come or gone."""
    try:
        return not changed(entry.files.every) and stamp_files(entry) == entry.files
    except (UserError, OSError):
        return False


def _stamps(paths: Iterable[Path]) -> Stamps:
    return {str(path): stamp(path) for path in paths}


def _graphs(entry: ModelEntry) -> dict[str, Path]:
    assert entry.load_spec
    paths = {"graph": entry.load_spec.path, **entry.load_spec.companions}
    return {role: Path(path) for role, path in paths.items() if path}


def with_weights(graph: Path) -> list[Path]:
    return [graph, *(graph.parent / name for name in weight_files(graph))]


def by_role(entry: ModelEntry) -> dict[str, Path]:
    """A graph may be renamed, but it matters which file is which."""
    folder = Path(entry.folder)
    if entry.load_spec is None and entry.triton:
        return {str(path.relative_to(folder.parent)): path for path in of_configured(folder)}
    if entry.load_spec is None:
        return {str(path.relative_to(folder)): path for path in of_pipeline(folder)}
    files = {}
    for role, graph in _graphs(entry).items():
        files[f":{role}"] = graph
        files |= {f":{role}:{name}": graph.parent / name for name in weight_files(graph)}
    if entry.load_spec.declared.sample:
        files[":sample"] = Path(entry.load_spec.declared.sample)
    if entry.load_spec.samples:
        files[":samples"] = Path(entry.load_spec.samples)
    # A Triton model may have both.
    for name in (FILENAME, "config.pbtxt") if entry.triton else (FILENAME,):
        files |= {f":{name}": path for path in nearest(entry, name)}
    beside = all_tasks()[entry.task].settings_files(folder)
    return files | {str(path.relative_to(folder)): path for path in beside}


def nearest(entry: ModelEntry, name: str) -> list[Path]:
    above = _graphs(entry)["graph"].absolute().parents
    return [folder / name for folder in above if (folder / name).is_file()][:1]


def of_configured(version: Path) -> set[Path]:
    return {*_code_of_version(version), *matching(version.parent, ["config.pbtxt"])}


def _code_of_version(folder: Path) -> list[Path]:
    return [*code_files(folder), *matching(folder.parent, ["*.py"])]


def of_pipeline(folder: Path) -> set[Path]:
    read = (
        path
        for path in matching(folder, ("*", "*/*"))
        if path.suffix in _CODE_AND_SETTINGS + _WEIGHTS and not _is_bulk_output(path)
    )
    return {folder / PIPELINE, *filter(Path.is_file, (*watched_files(folder), *read))}


def _is_bulk_output(path: Path) -> bool:
    return ".shard-" in path.name or path.parent.suffix == ".partial"
