"""Has the `samples` of model.yaml turned into a file of the model's inputs, once."""

import hashlib
import subprocess
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.files import inside
from ortserve.app.formats.manifest import FILENAME
from ortserve.workers.ipc import cache
from ortserve.workers.ipc.weights import stamp

_PREPARED = "samples.npz"


def with_real_inputs(entry: ModelEntry, folder: Path, samples: str | None) -> ModelEntry:
    """`folder` holds the model.yaml."""
    assert entry.load_spec
    tokenizer = Path(entry.folder, "tokenizer.json")
    load_spec = replace(entry.load_spec, tokenizer=str(tokenizer) if tokenizer.is_file() else None)
    if samples:
        setting = f"{folder / FILENAME}: samples"
        path = inside(folder, samples, setting)
        prepared = _prepared(path, replace(entry, load_spec=load_spec), setting)
        load_spec = replace(load_spec, samples=str(prepared))
    return replace(entry, load_spec=load_spec)


def _prepared(path: Path, entry: ModelEntry, setting: str) -> Path:
    assert entry.load_spec
    if not path.exists():
        raise UserError(f"{setting} names {path.name!r}, which is not in {path.parent}")
    files = [Path(entry.load_spec.path), path, *sorted(path.rglob("*"))]
    stamps = [(file, stamp(file)) for file in files if file.is_file()]
    given = (
        stamps,
        entry.task,
        [entry.task_options.get(name) for name in ("image", "normalises")],
        entry.load_spec.pixels,
        entry.load_spec.tokenizer,
    )

    def build(draft: Path) -> None:
        command = [sys.executable, "-P", "-m", "ortserve.app.bulk.samples"]
        command += [str(path), str(draft / _PREPARED)]
        done = subprocess.run(command, input=msgspec.json.encode(entry), capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"{setting}: {said or 'the process that read them was killed'}")

    key = hashlib.sha256(repr(given).encode()).hexdigest()[:32]
    return cache.keep(cache.folder() / key, build, entry.name) / _PREPARED
