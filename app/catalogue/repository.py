"""One model's directory in a Triton repository: its versions, under its config.pbtxt."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from ortserve.app.catalogue.reading import folder_task, read_model
from ortserve.app.errors import UserError
from ortserve.app.formats import triton_config
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.files import inside, visible
from ortserve.app.formats.labels import read_labels
from ortserve.app.formats.manifest import FILENAME, Manifest, read_manifest
from ortserve.app.formats.triton_config import Config
from ortserve.app.formats.triton_entry import PYTHON_FILE, configured_entry
from ortserve.workers.ipc.load_spec import Precision

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_DEFAULT_FILE = "model.onnx"


def is_triton_model(folder: Path) -> bool:
    if (folder / triton_config.FILENAME).exists():
        return True
    versions = (folder / version for version in versions_on_disk(folder))
    return any(visible(path, "*.onnx") or (path / PYTHON_FILE).is_file() for path in versions)


def versions_on_disk(folder: Path) -> list[str]:
    return sorted((name for name in _subfolders(folder) if _VERSION.fullmatch(name)), key=int)


def select_versions(folder: Path, config: Config) -> list[str]:
    present = versions_on_disk(folder)
    policy = config.get("version_policy", {})
    if "all" in policy:
        return present
    if "specific" in policy:
        return [version for version in present if int(version) in policy["specific"]["versions"]]
    return present[-(policy.get("latest", {}).get("num_versions") or 1) :]


def read_versions(
    name: str, folder: Path, precision: Precision, override: str | None
) -> list[ModelEntry]:
    """An entry for each version that the policy selects, the lowest first."""
    config, where = triton_config.read_config(folder, override)
    manifest = _read_manifest(folder)
    # A version that is pinned by a load request overrules the files.
    shares = {} if pins_version(override) else _shares(folder, manifest)
    manifest = manifest.model_copy(update={"traffic": {}})
    versions = list(shares) or select_versions(folder, config)
    # Git keeps no empty folder, and an ensemble's version holds nothing.
    if not versions_on_disk(folder) and triton_config.is_ensemble(config):
        versions = ["1"]
    if not versions:
        if present := versions_on_disk(folder):
            raise UserError(f"{where}: version_policy selects none of {', '.join(present)}")
        raise UserError(f"{folder} has no version: the model belongs in 1/{_DEFAULT_FILE} there")
    labels = {
        output["name"]: read_labels(folder, output["label_filename"], f"{where}: label_filename")
        for output in config["output"]
        if output["label_filename"]
    }
    warnings = (*triton_config.ignored(config), *_skipped_versions(folder, config))
    entries = []
    for version in versions:
        if triton_config.backend(config) == triton_config.BACKEND:
            model = _model_file(folder / version, config, manifest, where)
            beside = model.parent if (model.parent / "tokenizer.json").exists() else folder
            entry = _configure(
                read_model(name, model, folder, manifest, precision, beside), config, where
            )
        elif unused := manifest.model_fields_set - {"format", "name", "traffic"}:
            raise UserError(f"{folder / FILENAME}: {min(unused)} applies only to ONNX models")
        else:
            entry = configured_entry(name, folder / version, config, where)
        # What holds for every version is said once.
        said = entry.warnings + (warnings if version == versions[-1] else ())
        entry = replace(entry, version=version, labels=labels | entry.labels, warnings=said)
        entries.append(replace(entry, traffic=shares.get(version)))
    return entries


def pins_version(override: str | None) -> bool:
    """Whether a valid config from a load request chooses the versions."""
    given = json.loads(override) if override else {}
    return bool(given.get("version_policy") or given.get("versionPolicy"))


def _shares(folder: Path, manifest: Manifest) -> dict[str, float]:
    traffic, present = manifest.traffic, versions_on_disk(folder)
    for version in traffic:
        if version not in present:
            raise UserError(
                f"{folder / FILENAME}: traffic names version {version}, "
                f"and the folder has {', '.join(present) or 'none'}"
            )
    return {v: traffic[v] / sum(traffic.values()) for v in present if v in traffic}


def watched_files(folder: Path) -> Iterator[Path]:
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        # The bound on depth ends a loop of links.
        deep = len(Path(parent).relative_to(folder).parts) >= 3
        subfolders[:] = [] if deep else sorted(n for n in subfolders if not n.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _subfolders(folder: Path) -> list[str]:
    return [path.name for path in visible(folder, "*") if path.is_dir()]


def _read_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.task and folder_task(folder, manifest):
        raise UserError(
            f"{folder / FILENAME}: the task {manifest.task} needs a plain folder, "
            f"with no versions and no {triton_config.FILENAME}"
        )
    return manifest


def _model_file(version: Path, config: Config, manifest: Manifest, where: str) -> Path:
    if manifest.file:
        path = inside(version, manifest.file, f"{version.parent / FILENAME}: file")
    else:
        filename = config["default_model_filename"] or _DEFAULT_FILE
        path = inside(version, filename, f"{where}: default_model_filename")
    # A model with external weights may be a directory.
    path = path / _DEFAULT_FILE if os.path.isdir(path) else path
    if not os.path.isfile(path):
        held = ", ".join(found.name for found in visible(version, "*")[:8]) or "nothing"
        raise UserError(f"{version} has no {path.relative_to(version)}; it holds {held}")
    return path


def _configure(entry: ModelEntry, config: Config, where: str) -> ModelEntry:
    """Add what config.pbtxt says. Where model.yaml speaks too, it has the last word."""
    assert entry.load_spec
    declared, asks = entry.load_spec.declared, triton_config.asks_to_merge(config)
    if declared.independent_rows is None and triton_config.is_complete(config) and not asks:
        declared = replace(declared, independent_rows=False)
    declared = replace(declared, max_rows=declared.max_rows or config["max_batch_size"] or None)
    load_spec = replace(
        entry.load_spec,
        declared=declared,
        asks_to_merge=asks,
        graph_level=triton_config.graph_level(config),
        parameters=triton_config.parameters(config, where),
    )
    return replace(
        entry,
        load_spec=load_spec,
        devices=entry.devices or triton_config.devices(config),
        queue=triton_config.queue_policy(config),
        triton=config,
    )


def _skipped_versions(folder: Path, config: Config) -> Iterator[str]:
    for name in _subfolders(folder):
        if not _VERSION.fullmatch(name) and name != "warmup" and not name.endswith("_Pooling"):
            yield f"skipping the folder {name!r}: a version is a whole number with no leading zero"
    listed = config.get("version_policy", {}).get("specific", {}).get("versions", ())
    for version in sorted(set(listed) - set(map(int, versions_on_disk(folder)))):
        yield f"version_policy lists version {version}, which does not exist"
