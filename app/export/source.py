"""The original's files, in a folder or on the Hub."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats import exports, hub
from ortserve.app.formats.checkpoints import Checkpoint
from ortserve.app.formats.files import inside
from ortserve.app.formats.saved import SavedSettings

_PICKLE = "pytorch_model.bin"


class Source(Checkpoint):
    def __init__(self, text: str) -> None:
        self._address = None
        folder = Path(os.path.abspath(os.path.expanduser(text)))
        if not folder.is_dir():
            self._address = _address(text, folder)
            with hub.explained(self._address):
                folder = hub.snapshot(self._address, exports.SMALL_FILES)
        super().__init__(text, folder)

    def fetch_weights(self, say: Callable[[str], None]) -> None:
        if self._address:
            with hub.explained(self._address):
                self._download(self._address, say)
        for folder in dict.fromkeys([self.network, *self._modules]):
            needs = folder == self.network or (folder / _PICKLE).exists()
            if needs and not exports.has_weights(folder):
                raise UserError(
                    f"{self.name} has no {(folder / exports.WEIGHTS[0]).relative_to(self.folder)}. "
                    f"A {_PICKLE} is a pickle, which may run code, and is never read. If you "
                    "trust it, load the model and save it again, which writes safetensors"
                )

    def _download(self, address: hub.Address, say: Callable[[str], None]) -> None:
        files = hub.list_files(address, self.folder)
        for folder in dict.fromkeys([self.network, *self._modules]):
            shards = (
                SavedSettings(folder / exports.WEIGHTS[1]).section("weight_map").values.values()
            )
            for shard in sorted({str(name) for name in shards} or {exports.WEIGHTS[0]}):
                path = inside(folder, shard, f"{self.name}: a file of weights")
                name = path.relative_to(self.folder).as_posix()
                if (shards or name in files) and not path.is_file():
                    say(f"Downloading {name}")
                    hub.fetch_file(replace(address, file=None), self.folder, name)


def _address(text: str, path: Path) -> hub.Address:
    if path.exists():
        raise UserError(f"{text} is a file: name the model's folder")
    try:
        address = hub.Address.parse(hub.SCHEME + text.removeprefix(hub.SCHEME))
    except UserError:
        address = None
    if not address or address.file or text.startswith("."):
        raise UserError(
            f"{text} is neither a folder nor a Hub name, which is owner/name[@revision]"
        )
    return address
