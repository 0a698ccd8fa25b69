"""NumPy output: one array, with rows along axis 0. The header is written last."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ortserve.app.bulk.inputs.arrays import Stored
from ortserve.app.bulk.outputs.format import Chunk, WindowAnswers
from ortserve.app.errors import UserError

_ADVICE = "Write .jsonl or .parquet instead"


class Npy:
    reserved = 512

    def encode(self, answers: WindowAnswers) -> Chunk:
        if len(answers.outputs) != 1:
            raise UserError(
                f"an .npy file holds one array, and the outputs are {', '.join(answers.outputs)}."
                " Choose one with --outputs, or write .jsonl or .parquet"
            )
        [(name, values)] = answers.outputs.items()
        try:
            array = np.asarray(values)
        except ValueError:
            raise UserError(f"the rows of {name!r} differ in shape. {_ADVICE}") from None
        if array.dtype.kind not in "iufb":
            raise UserError(f"an .npy file holds numbers, and {name!r} does not. {_ADVICE}")
        layout = json.dumps([array.dtype.str, array.shape[1:]])
        return Chunk(answers.count, 0, array.tobytes(), layout)

    def widen(self, layout: str, other: str) -> str:
        if layout != other:
            raise UserError(f"rows differ in type or shape, {layout} and {other}. {_ADVICE}")
        return layout

    def finish(self, appended: Path, rows: int, layout: str) -> Path:
        with appended.open("r+b") as file:
            file.write(self._header(rows, layout))
        return appended

    def join(self, parts: Sequence[Path], whole: Path) -> None:
        rows, layout = 0, ""
        with whole.open("wb") as target:
            target.seek(self.reserved)
            for part in parts:
                with part.open("rb") as source:
                    stored = Stored(source)
                    own = json.dumps([stored.dtype.str, stored.shape[1:]])
                    rows, layout = rows + stored.shape[0], self.widen(layout or own, own)
                    shutil.copyfileobj(source, target)
        self.finish(whole, rows, layout)

    def _header(self, rows: int, layout: str) -> bytes:
        dtype, shape = json.loads(layout)
        fields = {"descr": dtype, "fortran_order": False, "shape": (rows, *shape)}
        size = self.reserved - npy.MAGIC_LEN - 2
        text = repr(fields).ljust(size - 1) + "\n"
        return npy.magic(1, 0) + size.to_bytes(2, "little") + text.encode()
