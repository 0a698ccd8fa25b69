"""Fetches hf://owner/name[@revision][/path.onnx]: the graph, its weights and what its task reads.

Neither Python nor a model.yaml is ever taken from the Hub.
"""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from app.errors import UserError
from app.models.files import inside
from app.models.folder import DECODER, ENCODER, TASK_FILES, is_whisper
from app.models.outline import weight_files

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.+\.onnx))?/?")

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
        return cls(match[1], match[2], match[3])

    def __str__(self) -> str:
        return f"{SCHEME}{self.repository}" + (f"@{self.revision}" if self.revision else "")


def download(address: Address) -> tuple[Path, Path | None]:
    """The snapshot's folder, and the model in it. That is None for Whisper, which has two."""
    try:
        folder = _describe(address)
        if not address.file and is_whisper(folder):
            for stem in (ENCODER, DECODER):
                _fetch_model(address, folder, [f"onnx/{stem}.onnx", f"{stem}.onnx"])
            return folder, None
        choices = [address.file] if address.file else ["onnx/model.onnx", "model.onnx"]
        return folder, _fetch_model(address, folder, choices)
    except UserError:
        raise
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise UserError(f"{address} cannot be downloaded: {_reason(error)}") from None


def _describe(address: Address) -> Path:
    """Fetch the small files. Without a network, the cached snapshot stands."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    folder = snapshot_download(
        address.repository,
        revision=address.revision,
        # A repository with none of the others still needs a snapshot to be found offline.
        allow_patterns=[*TASK_FILES, ".gitattributes"],
        tqdm_class=Silent,
    )
    return Path(folder)


def _fetch_model(address: Address, folder: Path, choices: list[str]) -> Path:
    cached = [name for name in choices if inside(folder, name, str(address)).is_file()]
    name = cached[0] if cached else _choose(address, folder, choices)
    model = _fetch(address, folder, name)
    for weights in weight_files(model):
        path = inside(model.parent, weights, f"{address}/{name}: the location of its weights")
        _fetch(address, folder, path.relative_to(folder).as_posix())
    return model


def _choose(address: Address, folder: Path, choices: list[str]) -> str:
    from huggingface_hub import HfApi

    files = HfApi().list_repo_files(address.repository, revision=folder.name)
    graphs = [name for name in files if name.endswith(".onnx")]
    for name in choices:
        if name in graphs:
            return name
    if not graphs:
        raise UserError(f"{address} holds no ONNX file; use an ONNX export of the model")
    listed = ", ".join(graphs[:12]) + (", ..." if len(graphs) > 12 else "")
    raise UserError(f"{address} has no {choices[0]}; add one of these to the address: {listed}")


def _fetch(address: Address, folder: Path, name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not (folder / name).is_file():
        log.info("downloading %s/%s", address, name)
        try:
            # The folder's name is the commit, so every file comes from the same one.
            hf_hub_download(address.repository, name, revision=folder.name)
        except LocalEntryNotFoundError:
            raise
        except EntryNotFoundError:
            raise UserError(f"{address} lacks the file {name!r}, which its model needs") from None
    return folder / name


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import OfflineModeIsEnabled, RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError):
        return "there is no such revision"
    for cause in (error, error.__cause__):
        if isinstance(cause, OfflineModeIsEnabled):
            return "it is not in the cache, and HF_HUB_OFFLINE is set"
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            return f"it does not exist, or needs an HF_TOKEN with access (status {status})"
    cause = error.__cause__ or error
    detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
    if isinstance(cause, OSError) and cause.strerror:
        return detail
    return f"it is not in the cache, and the Hub gave no answer ({detail})"
