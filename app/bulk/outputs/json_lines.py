"""JSON Lines output: one object a row, the kept columns first."""

import base64
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from app.bulk.inputs.window import values_of
from app.bulk.outputs.format import ERROR, Answers, Chunk

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE


class JsonLines:
    reserved = 0

    def encode(self, answers: Answers) -> Chunk:
        columns = {name: values_of(column) for name, column in answers.kept.items()}
        columns |= {name: list(values) for name, values in answers.outputs.items()}
        names = list(columns)
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        rows = rows or [{} for _ in range(answers.count)]
        for place, cause in answers.errors.items():
            rows[place] = {name: rows[place][name] for name in answers.kept} | {ERROR: cause}
        return Chunk(answers.count, len(answers.errors), b"".join(map(json_line, rows)))

    def widen(self, layout: str, other: str) -> str:
        return layout

    def finish(self, appended: Path, rows: int, layout: str) -> Path:
        return appended

    def join(self, parts: Sequence[Path], whole: Path) -> None:
        with whole.open("wb") as target:
            for part in parts:
                with part.open("rb") as source:
                    shutil.copyfileobj(source, target)


def json_line(value: Any) -> bytes:
    try:
        line = orjson.dumps(value, _plain, _OPTIONS)
        # orjson writes NaN and the infinities as null.
        if b"null" not in line:
            return line
    except orjson.JSONEncodeError:
        pass
    text = json.dumps(value, default=_plain, ensure_ascii=False, separators=(",", ":"))
    return f"{text}\n".encode()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        # By way of text, so that 0.1 in float32 stays 0.1.
        return (value.astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)
