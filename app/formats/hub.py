"""Fetches hf://owner/name[@revision][/path.onnx]: the graph, its weights and what its task reads.

Neither Python, a pickle nor a model.yaml is ever taken from the Hub.
"""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from ortserve.app.errors import UserError
from ortserve.app.formats import exports
from ortserve.app.formats.architectures import Clues, recognise
from ortserve.app.formats.checkpoints import refuse_unexportable
from ortserve.app.formats.files import inside, read_json
from ortserve.app.formats.folder import DECODER, ENCODER, TASK_FILES
from ortserve.app.formats.manifest import Manifest
from ortserve.app.formats.outline import weight_files

T = TypeVar("T")

SCHEME = "hf://"
CARD = "README.md"
# A revision may have slashes only where its form tells its end from the path's start.
_ADDRESS = re.compile(
    r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?"
    r"(?:/(.+\.(?:onnx|ort)))?/?"
)
_ABSENT = (401, 403, 404)
_BUSY = (429, 502, 503, 504)
# Seconds to wait before each further attempt, unless the Hub names a time.
_PAUSES = (1, 2, 4, 8, 16)
_PATIENCE = 120

log = logging.getLogger("ortserve")


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None
    file: str | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if not (match := _ADDRESS.fullmatch(text)):
            raise UserError(f"{text} is not of the form hf://owner/name[@revision][/path.onnx]")
        return cls(match[1], match[2] and unquote(match[2]), match[3])

    def __str__(self) -> str:
        return f"{SCHEME}{self.repository}" + (f"@{self.revision}" if self.revision else "")


@dataclass(frozen=True)
class Download:
    # The snapshot; or else an export, which is a model folder like any other.
    folder: Path
    # The graph in a snapshot. None where the task reads the whole folder.
    model: Path | None = None
    exported: bool = False


class NotOnHub(UserError):
    """The Hub itself says that it has no such repository, or none for this user."""


class _NoGraph(Exception):
    """The repository has weights that can be exported, and no ONNX file."""


def download(address: Address) -> Download:
    with explained(address):
        # Some repositories keep a tokenizer.json only beside the graph.
        small = [
            CARD,
            "processor_config.json",
            *TASK_FILES,
            *(f"onnx/{name}" for name in TASK_FILES),
        ]
        # A voice's settings are named after its graph.
        folder = snapshot(address, small + [f"{address.file}.json"] * bool(address.file))
        task = _task_of(folder)
        if task == "ctc-transcription":
            snapshot(replace(address, revision=folder.name), ["vocab.json"])
        export = exports.place(address.repository, folder.name)
        with contextlib.suppress(_NoGraph):
            if not address.file and export.is_dir():
                raise _NoGraph
            if not address.file and (task == "transcription" or _is_encoder_decoder(folder)):
                encoder, _ = (
                    _fetch_model(address, folder, [f"onnx/{stem}.onnx", f"{stem}.onnx"])
                    for stem in (ENCODER, DECODER)
                )
                return Download(folder, None if task == "transcription" else encoder)
            choices = [address.file] if address.file else ["onnx/model.onnx", "model.onnx"]
            model = _fetch_model(address, folder, choices)
            is_voice = model.with_name(f"{model.name}.json").exists()
            return Download(model.parent if is_voice else folder, model)
    if not export.is_dir():
        refuse_unexportable(str(address), folder)
    source, name = f"{SCHEME}{address.repository}@{folder.name}", address.repository.split("/")[1]
    exports.make(export, source, name, str(address))
    return Download(export, exported=True)


def _task_of(folder: Path) -> str | None:
    # Broken files are for the reading to report.
    with contextlib.suppress(UserError):
        return recognise(Clues(folder, Manifest()))
    return None


def _is_encoder_decoder(folder: Path) -> bool:
    """One that writes text. A classifier of the kind is a single graph."""
    config = read_json(folder / "config.json")
    names = str(config.get("architectures"))
    writes = "ForConditionalGeneration" in names or "MTModel" in names
    return writes and bool(config.get("is_encoder_decoder"))


@contextlib.contextmanager
def explained(address: Address) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        kind = NotOnHub if getattr(_response(error), "status_code", None) in _ABSENT else UserError
        raise kind(f"{address} cannot be downloaded: {_reason(error)}") from None


def snapshot(address: Address, patterns: Iterable[str], *, progress: bool = False) -> Path:
    """The folder, named for its commit, of the files that match. Offline, the cached one."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    def fetch() -> Any:
        return snapshot_download(
            address.repository,
            revision=address.revision,
            # A repository with none of the others still needs a snapshot to be found offline.
            allow_patterns=[*patterns, ".gitattributes"],
            tqdm_class=None if progress else Silent,
        )

    return Path(_retrying(fetch))


def list_files(address: Address, folder: Path) -> list[str]:
    """Of the snapshot's commit. Where the Hub gives no answer, cached weights stand for them."""
    from huggingface_hub import HfApi

    try:
        return _retrying(partial(HfApi().list_repo_files, address.repository, revision=folder.name))
    except Exception:
        if not exports.has_weights(folder):
            raise
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def fetch_file(address: Address, folder: Path, name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not (path := inside(folder, name, str(address))).is_file():
        log.info("downloading %s/%s", address, name)
        try:
            # The folder's name is the commit, so every file comes from the same one.
            _retrying(partial(hf_hub_download, address.repository, name, revision=folder.name))
        except Exception as error:
            if isinstance(error, EntryNotFoundError) and type(error) is not LocalEntryNotFoundError:
                problem = f"lacks the file {name!r}, which its model needs"
            else:
                problem = f"needs the file {name!r}, which cannot be downloaded: {_reason(error)}"
            raise UserError(f"{address} {problem}") from None
    return path


def _fetch_model(address: Address, folder: Path, choices: list[str]) -> Path:
    cached = [name for name in choices if inside(folder, name, str(address)).is_file()]
    name = cached[0] if cached else _choose(address, folder, choices)
    model = fetch_file(address, folder, name)
    for weights in weight_files(model):
        path = inside(model.parent, weights, f"{address}/{name}: the location of its weights")
        fetch_file(address, folder, path.relative_to(folder).as_posix())
    return model


def _choose(address: Address, folder: Path, choices: list[str]) -> str:
    files = list_files(address, folder)
    graphs = [name for name in files if name.endswith((".onnx", ".ort"))]
    for name in choices:
        if name in graphs:
            return name
    if not graphs:
        if not address.file and not set(files).isdisjoint(exports.WEIGHTS):
            raise _NoGraph
        raise UserError(f"{address} holds no ONNX file, and no {exports.WEIGHTS[0]} to export")
    listed = ", ".join(graphs[:12]) + (", ..." if len(graphs) > 12 else "")
    raise UserError(f"{address} has no {choices[0]}; add one of these to the address: {listed}")


def _retrying(request: Callable[[], T]) -> T:
    """The client retries only some of its requests, and which ones depends on its release."""
    deadline = time.monotonic() + _PATIENCE
    for usual in _PAUSES:
        try:
            return request()
        except Exception as error:
            if (response := _response(error)) is None or response.status_code not in _BUSY:
                raise
            asked = response.headers.get("retry-after", "")
            pause = int(asked) if asked.isdecimal() else usual
            if time.monotonic() + pause > deadline:
                raise
            log.warning("the Hub answered %d; trying again in %d s", response.status_code, pause)
            time.sleep(pause)
    return request()


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((response for response in responses if response is not None), None)


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import OfflineModeIsEnabled, RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError):
        return "there is no such revision"
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in (error, error.__cause__)):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    status = getattr(_response(error), "status_code", None)
    if status in _ABSENT:
        return f"it does not exist, or needs an HF_TOKEN with access (status {status})"
    if status in _BUSY:
        advice = "; an HF_TOKEN raises its rate limit" if status == 429 else ""
        return f"it is not in the cache, and the Hub keeps answering with status {status}{advice}"
    cause = error.__cause__ or error
    detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
    if isinstance(cause, OSError) and cause.strerror:
        return detail
    return f"it is not in the cache, and the Hub gave no answer ({detail})"
