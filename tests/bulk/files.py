"""Small files and models for the bulk tests, and runs of them."""

import contextlib
import csv
import io
import json

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ortserve.app.bulk import run as running
from ortserve.app.bulk.backend import Description
from ortserve.app.bulk.job import BulkJob
from ortserve.app.bulk.stored import digest
from ortserve.app.errors import Invalid
from ortserve.app.formats.entry import Port
from tests.graphs import build, constant, node, tensor

WEIGHTS = np.array([[1, 0.5], [10, -1], [100, 2], [1000, 0.25]], np.float32)
_DATATYPES = {"float": "FP32", "int64": "INT64", "string": "BYTES", "bool": "BOOL"}


def linear(weights=WEIGHTS):
    """y = x @ weights, so that no two columns can be swapped unnoticed."""
    return build(
        [node("MatMul", ["x", "w"], ["y"])],
        [tensor("x", "FP32", ["batch", len(weights)])],
        [tensor("y", "FP32", ["batch", weights.shape[1]])],
        [constant("w", weights)],
    )


def features(rows):
    return np.random.default_rng(rows).standard_normal((rows, 4)).astype(np.float32)


def plain(model, **feed):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feed)


def write_features(path, x):
    match path.suffix:
        case ".npy":
            np.save(path, x)
        case ".npz":
            np.savez_compressed(path, x=x)
        case ".jsonl":
            path.write_text("".join(json.dumps({"x": row}) + "\n" for row in x.tolist()))
        case ".csv" | ".gz":
            np.savetxt(path, x, "%.9g", ",", header="a,b,c,d", comments="")
        case ".parts":
            path.mkdir()
            for number, part in enumerate(np.array_split(x, 12)):
                write_features(path / f"part.{number}.parquet", part)
        case ".parquet":
            pq.write_table(pa.table(dict(zip("abcd", x.T, strict=True))), path, row_group_size=700)
    return path


def read_cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_rows(path):
    if path.suffix == ".csv":
        return [{name: json.loads(cell) for name, cell in row.items()} for row in read_cells(path)]
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_array(path, name="y"):
    return np.load(path) if path.suffix == ".npy" else np.array([r[name] for r in read_rows(path)])


class InProcess:
    """ONNX Runtime behind the backend seam, for tests of files that need no worker."""

    def __init__(self, path, **facts):
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.feeds = []
        facts = {"stacks": True, **facts}
        inputs, outputs = _ports(self.session.get_inputs()), _ports(self.session.get_outputs())
        self.description = Description(
            name="m", task="tensors", digest=digest(path), inputs=inputs, outputs=outputs, **facts
        )

    async def tensors(self, feeds, wanted):
        self.feeds += feeds
        try:
            return [dict(zip(wanted, self.session.run(wanted, f), strict=True)) for f in feeds]
        except Exception as error:
            raise Invalid(str(error)) from None


def _ports(tensors):
    return {
        t.name: Port(
            name=t.name,
            datatype=_DATATYPES[t.type[len("tensor(") : -1]],
            shape=tuple(size if isinstance(size, int) else -1 for size in t.shape),
        )
        for t in tensors
    }


def predict(model, source, output, **options):
    """A whole run, with the model in this process. Returns what the run said."""
    backend = model if isinstance(model, InProcess) else InProcess(model)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        patch.setattr(running.BulkRun, "_backend", lambda _: contextlib.nullcontext(backend))
        running.run(BulkJob(model="m", input=source, output=output, **options))
    return said.getvalue()
