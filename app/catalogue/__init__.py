"""Every model that the command line names, wherever it lies.

A name is only ever looked up among the folders that exist, and never joined to a path.
"""

import contextlib
import os
import re
import socket
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from ortserve.app.catalogue import buckets, reading, repository
from ortserve.app.catalogue.identity import stamp_files
from ortserve.app.errors import NotFound, UserError
from ortserve.app.formats import checkpoints, exports, folder, hub, triton_config
from ortserve.app.formats.entry import Files, ModelEntry
from ortserve.app.formats.files import visible
from ortserve.app.formats.manifest import FILENAME, Manifest, read_manifest
from ortserve.app.formats.stamps import FilesChanged
from ortserve.app.formats.tokenizer_files import TOKENIZER
from ortserve.app.formats.triton_config import Config
from ortserve.app.task_api.task import FolderTask
from ortserve.app.tasks import all_tasks
from ortserve.app.tasks.triton import ConfiguredTask
from ortserve.workers.ipc.load_spec import Precision
from ortserve.workers.ipc.weights import stamp

_DIRECTORIES = re.compile(r"(?<![\w:/.])/(?:[^\s/'\"]+/)+")


@dataclass(frozen=True)
class _Source:
    # As the operator would know it.
    origin: str
    path: Path
    # A "directory" is a plain folder or a Triton model, by what it holds when it is read.
    # A "checkpoint" is a folder of PyTorch weights, whose export is served.
    kind: Literal["file", "directory", "hub", "checkpoint"]
    # The graph in a snapshot from the Hub.
    model: Path | None = None
    # Why the argument that names it could not be used.
    problem: str = ""


class Catalogue:
    def __init__(
        self,
        arguments: Sequence[str],
        precision: Precision = "fp32",
        *,
        allow_empty: bool = False,
        allow_bucket_code: bool = False,
        keep_going: bool = False,
    ) -> None:
        """`allow_empty` takes a folder with no model for a repository that will be filled.

        With `keep_going`, an argument that cannot be used is a model that cannot be read.
        """
        self.mirrors: list[buckets.Mirror] = []
        # The arguments that could not be used, each with the name that stands for it.
        self.unusable: dict[str, str] = {}
        self._allow_empty = allow_empty
        self._allow_bucket_code = allow_bucket_code
        self._precision = precision
        self._named: list[tuple[str, _Source]] = []
        self._repositories: list[Path] = []
        problems = []
        for argument in arguments:
            try:
                with _reporting_os_errors():
                    self._add(argument, allow_empty)
            except UserError as error:
                problems.append(str(error))
                name, target = _split(argument)
                source = _Source(target, Path(os.devnull), "file", problem=str(error))
                self.unusable[argument] = name = name or Path(target).name.removesuffix(".onnx")
                self._named.append((name, source))
        if problems and not keep_going:
            raise UserError("\n".join(problems))
        with _reporting_os_errors():
            for name in self.names():
                self._find(name)

    def try_again(self, argument: str) -> tuple[list[str], list[buckets.Mirror]]:
        """The models and the mirror that an unusable argument now brings. Raises UserError."""
        found = Catalogue([argument], self._precision, allow_empty=self._allow_empty)
        name = self.unusable.pop(argument)
        kept = [pair for pair in self._named if not (pair[0] == name and pair[1].problem)]
        # Other threads read these. A model must not be seen without the mirror that it is from.
        self.mirrors = self.mirrors + found.mirrors
        self._named = kept + found._named
        self._repositories = self._repositories + found._repositories
        return found.names(), found.mirrors

    def names(self) -> list[str]:
        found = [name for name, _ in self._named]
        for root in self._repositories:
            found += [path.name for path in _children(root) if _holds_model(path)]
        return list(dict.fromkeys(found))

    def read(self, name: str, config: str | None = None) -> list[ModelEntry]:
        """Each selected version, the lowest first; or a pipeline's models, then the pipeline.

        `config` is JSON that takes the place of config.pbtxt.
        """
        mirror = self._mirror_of(name)
        with _reporting_os_errors(), mirror.installing if mirror else contextlib.nullcontext():
            # Only a reading tells which files count, and only one after their stamps is of them.
            before = [stamp_files(entry) for entry in self._read(name, config)]
            entries = [replace(e, files=stamp_files(e)) for e in self._read(name, config)]
        if len(entries) != len(before) or not all(map(_read_alike, entries, before)):
            raise FilesChanged(name)
        task = all_tasks()[entries[-1].task]
        is_code = not entries[-1].load_spec and issubclass(task, FolderTask) and task.runs_code
        if mirror and is_code and not self._allow_bucket_code:
            raise UserError(
                f"{name} is Python code from {mirror.address}, which runs only with "
                "--allow-bucket-code: whoever can write to the bucket would control the server"
            )
        return [replace(self._completed(entry), traffic=entry.traffic) for entry in entries]

    def _completed(self, entry: ModelEntry) -> ModelEntry:
        task = all_tasks()[entry.task]
        return task.complete(entry, self.read) if issubclass(task, ConfiguredTask) else entry

    def fetch(self, name: str) -> None:
        """Download whatever a bucket has newly for this model. It blocks."""
        holder = self._mirror_of(name)
        for mirror in self.mirrors:
            if not mirror.is_repository:
                if mirror is holder:
                    mirror.fetch()
            elif mirror is holder or (name not in self.names() and _may_name_model(name)):
                mirror.fetch(name)

    def _mirror_of(self, name: str) -> buckets.Mirror | None:
        with contextlib.suppress(NotFound, UserError, OSError):
            path = self._find(name).path
            return next((m for m in self.mirrors if path.is_relative_to(m.folder)), None)
        return None

    def _read(self, name: str, config: str | None) -> list[ModelEntry]:
        source = self._find(name)
        if source.problem:
            raise UserError(source.problem)
        if source.path.parent in self._repositories and source.kind == "directory":
            _check_stated_name(source.path)
        if _is_triton(source):
            return repository.read_versions(name, source.path, self._precision, config)
        if config is not None:
            raise UserError(f"{name!r} takes no config: it is not in a Triton repository")
        return self._read_plain(name, source)

    def fingerprint(self, name: str) -> Hashable:
        """Changes when the model's files do. None for a model that is gone."""
        try:
            source = self._find(name)
            if source.kind == "hub" or source.problem:
                return str(source.path)
            own = checkpoints.saved_files if source.kind == "checkpoint" else reading.watched_files
            watched = repository.watched_files if _is_triton(source) else own
            return tuple((str(path), stamp(path)) for path in watched(source.path))
        except NotFound:
            return None
        except (UserError, OSError) as error:
            # Not gone: reading it will fail, and what is being served stays.
            return str(error)

    def versions(self, name: str) -> list[str]:
        """Those on disk, whether or not they are served. Only a Triton model has any."""
        try:
            source = self._find(name)
            return repository.versions_on_disk(source.path) if _is_triton(source) else []
        except (NotFound, UserError, OSError):
            return []

    def triton_config(self, name: str, override: str | None = None) -> Config | None:
        """None where it has none, or one that `read` will find fault with."""
        with contextlib.suppress(NotFound, UserError, OSError):
            if _is_triton(source := self._find(name)):
                return triton_config.read_config(source.path, override)[0]
        return None

    def has_python_models(self) -> bool:
        configs = filter(None, map(self.triton_config, self.names()))
        return any(map(triton_config.runs_python, configs))

    def has_language_models(self) -> bool:
        return any(map(self._is_language_model, self.names()))

    def _is_language_model(self, name: str) -> bool:
        with contextlib.suppress(NotFound, UserError, OSError):
            source = self._find(name)
            return not _is_triton(source) and reading.task_name(source.path) == "generation"
        return False

    def without_paths(self, text: str) -> str:
        """An operator's message, made fit for a client."""
        for root in self.roots():
            text = text.replace(f"{root}/", "").replace(root, ".")
        host = re.escape(socket.gethostname())
        return re.sub(rf"(?<=hostname=){host}", "...", _DIRECTORIES.sub("", text))

    def roots(self) -> list[str]:
        """The folders that messages may name, links resolved and not, the longest first."""
        folders = list(self._repositories)
        for source in (source for _, source in self._named if not source.problem):
            folders.append(
                folder.task_folder(source.path) if source.kind == "file" else source.path
            )
            if source.kind == "hub":
                folders.append(source.path.parents[1])
        both = {str(form) for path in folders for form in (path, path.resolve())}
        return sorted(both - {os.sep}, key=len, reverse=True)

    def _add(self, argument: str, allow_empty: bool) -> None:
        name, target = _split(argument)
        if target.startswith(hub.SCHEME):
            address = hub.Address.parse(target)
            got = hub.download(address)
            source = _Source(target, got.folder, "directory" if got.exported else "hub", got.model)
            self._name(name or address.repository.partition("/")[2], source)
            return
        # Links stay as they are: weights and tokenizers lie beside the link, not its target.
        path, mirror = Path(os.path.abspath(os.path.expanduser(target))), None
        if target.startswith(buckets.SCHEMES):
            mirror = buckets.Mirror(target)
            mirror.fetch()
            path = mirror.path
        if not target or not path.exists():
            raise UserError(_missing(target, path))
        if not path.is_dir():
            if path.name in (FILENAME, triton_config.FILENAME, folder.PIPELINE):
                raise UserError(f"{target} is not a model: name its folder, {path.parent}")
            self._name(name or path.stem, _Source(target, path, "file"))
        elif _is_one_model(path):
            stated = name or read_manifest(path).name or path.name
            self._name(stated, _Source(target, path, "directory"))
        elif exports.has_weights(path):
            checkpoints.exported(target, path)
            self._name(name or path.name, _Source(target, path, "checkpoint"))
        elif not allow_empty and not any(map(_holds_model, _children(path))):
            raise UserError(
                f"{target} holds no model: no .onnx file, no {folder.PIPELINE}, "
                "and no NAME/VERSION/model.onnx as in a Triton repository"
            )
        elif name:
            raise UserError(f"{target} is a repository, so it cannot be given the name {name!r}")
        else:
            self._repositories.append(path)
        if mirror:
            mirror.is_repository = path in self._repositories
            self.mirrors.append(mirror)

    def _name(self, name: str, source: _Source) -> None:
        if not _may_name_model(name):
            raise UserError(f"{name!r} cannot name a model in a URL; give it another: NAME=MODEL")
        self._named.append((name, source))

    def _find(self, name: str) -> _Source:
        found = [source for known, source in self._named if known == name]
        for root in self._repositories:
            if name in _listing(root) and _holds_model(root / name):
                found.append(_Source(str(root / name), root / name, "directory"))
        if not found:
            for root in self._repositories:
                # A volume that has dropped out is an error, and not the removal of its models.
                os.listdir(root)
            raise NotFound(f"there is no model named {name[:200]!r}")
        if len(found) > 1:
            raise UserError(
                f"two models are named {name!r}: {found[0].origin} and {found[1].origin}. "
                "Rename one, as in NAME=MODEL"
            )
        return found[0]

    def _read_plain(self, name: str, source: _Source) -> list[ModelEntry]:
        path, precision = source.path, self._precision
        if source.kind == "file":
            return [reading.read_file(name, path, precision)]
        if source.kind == "directory":
            return reading.read_folder(name, path, precision)
        if source.kind == "checkpoint":
            return reading.read_folder(name, checkpoints.exported(source.origin, path), precision)
        if source.model is None:
            task = reading.folder_task(path, Manifest())
            assert task
            return task.read_entries(name, path, Manifest(), precision)
        nearest = (each for each in (path, source.model.parent) if (each / TOKENIZER).is_file())
        beside = next(nearest, path)
        return [reading.read_model(name, source.model, path, Manifest(), precision, beside)]


def _may_name_model(name: str) -> bool:
    return "/" not in name and name not in ("", ".", "..") and name.isprintable()


def _read_alike(entry: ModelEntry, before: Files) -> bool:
    # A pipeline's data is not read here, and its running predecessor may be writing some.
    return entry.files == before if entry.load_spec else entry.files.ingress == before.ingress


@contextlib.contextmanager
def _reporting_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}") from None


def _split(argument: str) -> tuple[str | None, str]:
    """NAME=MODEL, unless the sign is part of a path."""
    name, sign, target = argument.partition("=")
    if not sign or not name or os.path.lexists(argument):
        return None, argument
    if "/" in name and not ("://" in target or os.path.lexists(target)):
        return None, argument
    return name, target


def _missing(target: str, path: Path) -> str:
    if path.is_symlink():
        return f"{target} is a link to {path.readlink()}, which does not exist"
    if "://" in target and not target.startswith(buckets.SCHEMES):
        return f"{target}: only local paths, hf://, s3://, gs:// and az:// can be served"
    if target.count("/") == 1 and path.suffix != ".onnx" and not path.parent.exists():
        return f"{target} does not exist. For a model on Hugging Face, write hf://{target}"
    return f"{target or repr(target)} does not exist"


def _check_stated_name(path: Path) -> None:
    if (stated := read_manifest(path).name) not in (None, path.name):
        raise UserError(
            f"{path / FILENAME}: the name {stated!r} is not the folder's, "
            "and in a repository the folder names the model"
        )


def _listing(root: Path) -> list[str]:
    try:
        return [name for name in os.listdir(root) if name[0] != "." and name.isprintable()]
    except OSError:
        return []


def _children(root: Path) -> list[Path]:
    return [root / name for name in sorted(_listing(root))]


def _is_triton(source: _Source) -> bool:
    path = source.path
    if source.kind != "directory" or (path / folder.PIPELINE).exists():
        return False
    if (path / triton_config.FILENAME).exists():
        return True
    if folder.onnx_files(path):
        return False
    return bool(repository.versions_on_disk(path)) or not (path / FILENAME).exists()


def _is_one_model(path: Path) -> bool:
    marks = (FILENAME, folder.PIPELINE, "model.onnx", "onnx/model.onnx")
    if any((path / mark).is_file() for mark in marks) or repository.is_triton_model(path):
        return True
    # A stray file does not make a repository a model.
    return bool(folder.onnx_files(path)) and not any(
        _holds_model(child) and repository.is_triton_model(child) for child in _children(path)
    )


def _holds_model(path: Path) -> bool:
    """Also true of a model that is laid out wrongly, so that reading it says what is wrong."""
    if not os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):
        return False
    marks = (triton_config.FILENAME, FILENAME, folder.PIPELINE)
    return (
        any((path / mark).exists() for mark in marks)
        or bool(repository.versions_on_disk(path))
        or bool(folder.onnx_files(path) or visible(path, "*/*.onnx"))
    )
