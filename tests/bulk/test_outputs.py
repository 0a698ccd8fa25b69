import json

import numpy as np
import pyarrow as pa
import pytest

from ortserve.app.bulk.outputs.format import WindowAnswers
from ortserve.app.bulk.outputs.json_lines import JsonLines
from ortserve.app.bulk.outputs.parquet import Parquet


def through_json(answers):
    return [json.loads(line) for line in JsonLines().encode(answers).data.splitlines()]


def through_arrow(answers):
    return pa.ipc.open_stream(Parquet(False).encode(answers).data).read_all().to_pylist()


@pytest.mark.parametrize("written", [through_json, through_arrow])
@pytest.mark.parametrize("shape", [(3,), (1, 1), (3, 2), (3, 1, 2), (2, 2, 2, 1), (2, 0), (0, 2)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "u1", "?"])
def test_any_tensor_is_written_row_by_row(written, shape, dtype):
    array = np.arange(np.prod(shape)).reshape(shape[::-1]).astype(dtype).T
    rows = written(WindowAnswers(len(array), {}, {'100% "y"': array}))
    assert rows == [{'100% "y"': row} for row in array.tolist()]


def test_json_keeps_what_null_would_hide():
    y = np.array([[0.1, np.nan], [-np.inf, 2]], np.float32)
    chunk = JsonLines().encode(WindowAnswers(2, {"id": [None, 2**70]}, {"y": y}))
    assert chunk.data.splitlines() == [
        b'{"id":null,"y":[0.1,NaN]}',
        b'{"id":1180591620717411303424,"y":[-Infinity,2.0]}',
    ]
