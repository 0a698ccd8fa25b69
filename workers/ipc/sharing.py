"""Stores weights once: a rewritten graph reads from its source's file whatever that has already."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.ipc.weights import external

# Tensors are looked up by this many of their first bytes, and then compared whole.
_KEY_BYTES = 32
_ALIGNMENT = 64


class _Stored(NamedTuple):
    tensor: onnx.TensorProto
    file: Path
    offset: int
    # Its bytes, in a row for each index along the first axis.
    rows: Array


def share_weights(folder: Path, source: Path) -> None:
    """Rewrites the graphs in the folder. The source's files must never change."""
    graphs = [path for path in folder.rglob("*.onnx") if external(path).files]
    # ONNX Runtime follows a link only for a main graph's weights, which `open_session` hands it.
    if not external(source).files or any(external(path).nested for path in graphs):
        return
    known = defaultdict(list)
    for stored in _stored(onnx.load(source, load_external_data=False), source.parent):
        known[_key(stored.rows)].append(stored)
    replaced = {path.parent / name for path in graphs for name in external(path).files}
    for path in graphs:
        _rewrite(path, known)
    for file in replaced - {p.parent / name for p in graphs for name in external(p).files}:
        file.unlink()


def _rewrite(path: Path, known: dict[tuple[int, bytes], list[_Stored]]) -> None:
    model, links = onnx.load(path, load_external_data=False), dict[Path, str]()

    def borrow(tensor: onnx.TensorProto, part: _Stored) -> None:
        if part.file not in links:
            links[part.file] = f"{path.name}.shared{len(links)}"
            link = path.with_name(links[part.file])
            link.symlink_to(os.path.relpath(part.file, link.parent.resolve()))
        _locate(tensor, links[part.file], part.offset, part.rows.size)

    graph, joins = model.graph, []
    inputs = {value.name for value in graph.input}
    with path.with_name(f"{path.name}.own").open("wb") as own:
        for stored in list(_stored(model, path.parent)):
            tensor, parts = stored.tensor, _parts(stored, known)
            if len(parts) == 1:
                borrow(tensor, parts[0])
            elif parts and tensor.name not in inputs:
                # Products that were joined into one. ONNX Runtime joins them again as it loads.
                names = [f"{tensor.name}/{number}" for number in range(len(parts))]
                joins.append(onnx.helper.make_node("Concat", names, [tensor.name], axis=1))
                pieces = [tensor, *(graph.initializer.add() for _ in parts[1:])]
                for piece, name, part in zip(pieces, names, parts, strict=True):
                    piece.CopyFrom(part.tensor)
                    piece.name = name
                    borrow(piece, part)
            else:
                offset = own.seek(-own.tell() % _ALIGNMENT, os.SEEK_CUR)
                _locate(tensor, Path(own.name).name, offset, own.write(stored.rows.data))
    for join in joins:
        graph.node.insert(0, join)
    path.write_bytes(model.SerializeToString())


def _parts(stored: _Stored, known: dict[tuple[int, bytes], list[_Stored]]) -> list[_Stored]:
    """The known tensors that make this one, side by side. Empty if there are none."""
    parts, rest = [], stored.rows
    while rest.size:
        alike = (
            part
            for part in known.get(_key(rest), ())
            if part.tensor.data_type == stored.tensor.data_type
            and np.array_equal(part.rows, rest[:, : part.rows.shape[1]])
        )
        if (part := next(alike, None)) is None:
            return []
        parts.append(part)
        rest = rest[:, part.rows.shape[1] :]
    matrices = all(len(each.tensor.dims) == 2 for each in (stored, *parts))
    return parts if matrices or len(parts) == 1 else []


def _key(rows: Array) -> tuple[int, bytes]:
    return len(rows), rows[0, :_KEY_BYTES].tobytes()


def _stored(model: onnx.ModelProto, folder: Path) -> Iterator[_Stored]:
    files: dict[str, Array] = {}
    for tensor in model.graph.initializer:
        if where := {entry.key: entry.value for entry in tensor.external_data}:
            name, offset = where["location"], int(where.get("offset", 0))
            if name not in files:
                files[name] = np.memmap(folder / name, np.uint8, "r")
            content = files[name][offset:][: int(where.get("length", len(files[name])))]
            count = tensor.dims[0] if len(tensor.dims) > 1 else 1
            rows = content.reshape(1 if content.size % count else count, -1)
            yield _Stored(tensor, (folder / name).resolve(), offset, rows)


def _locate(tensor: onnx.TensorProto, file: str, offset: int, length: int) -> None:
    tensor.ClearField("external_data")
    for key, value in (("location", file), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
