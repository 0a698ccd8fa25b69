"""JSON Lines output: one object a row, the kept columns first."""

import base64
import contextlib
import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from ortserve.app.bulk.inputs.window import values_of
from ortserve.app.bulk.outputs.format import ERROR, Chunk, WindowAnswers
from ortserve.workers.ipc.tensors import Array


class JsonLines:
    reserved = 0

    def encode(self, answers: WindowAnswers) -> Chunk:
        kept = {name: _cells(values_of(column)) for name, column in answers.kept.items()}
        columns = kept | {name: _cells(values) for name, values in answers.outputs.items()}
        template = _template(columns)
        rows = zip(*columns.values(), strict=True) if columns else [()] * answers.count
        lines = [template % row for row in rows]
        template = _template([*kept, ERROR])
        for place, cause in answers.errors.items():
            lines[place] = template % (*(cells[place] for cells in kept.values()), to_json(cause))
        return Chunk(answers.count, len(answers.errors), b"".join(lines))

    def widen(self, layout: str, other: str) -> str:
        return layout

    def finish(self, appended: Path, rows: int, layout: str) -> Path:
        return appended

    def join(self, parts: Sequence[Path], whole: Path) -> None:
        with whole.open("wb") as target:
            for part in parts:
                with part.open("rb") as source:
                    shutil.copyfileobj(source, target)


def to_json(value: Any) -> bytes:
    with contextlib.suppress(orjson.JSONEncodeError):
        text = orjson.dumps(value, _plain, orjson.OPT_SERIALIZE_NUMPY)
        # orjson writes NaN and the infinities as null.
        if b"null" not in text:
            return text
    return json.dumps(value, default=_plain, ensure_ascii=False, separators=(",", ":")).encode()


def _template(names: Iterable[str]) -> bytes:
    return b"{%b}\n" % b",".join(to_json(name).replace(b"%", b"%%") + b":%b" for name in names)


def _cells(values: Array | list[Any]) -> list[bytes]:
    if not isinstance(values, np.ndarray) or values.dtype.hasobject or not values.size:
        return [to_json(value) for value in values]
    # Numbers are encoded all at once and cut apart, which is several times faster.
    opening, closing = b"[" * (values.ndim - 1), b"]" * (values.ndim - 1)
    inner = to_json(values)[values.ndim : -values.ndim]
    return [opening + cell + closing for cell in inner.split(closing + b"," + opening)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        # By way of text, so that 0.1 in float32 stays 0.1.
        return (value.astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)
