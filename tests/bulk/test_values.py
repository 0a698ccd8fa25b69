import numpy as np
import pyarrow as pa
import pytest

from ortserve.app.bulk.inputs.window import Cells
from ortserve.app.bulk.values import Converter
from ortserve.workers.ipc.tensors import DTYPES


def convert(datatype, column):
    faults = {}
    values = Converter(DTYPES[datatype]).column("c", column, faults)
    return [None if value is None else np.asarray(value).tolist() for value in values], faults


@pytest.mark.parametrize(
    ("datatype", "column", "expected"),
    [
        ("INT64", [2**63 - 1, 1.0], [2**63 - 1, 1]),
        ("INT64", Cells(pa.array(["9007199254740993", "2.0"]), "."), [2**53 + 1, 2]),
        ("UINT64", [[1, 2**64 - 1]], [[1, 2**64 - 1]]),
        ("BOOL", Cells(pa.array(["TRUE", "0"]), "."), [True, False]),
        ("FP64", [10**30, 0.1], [1e30, 0.1]),
        ("BF16", [1.5], [1.5]),
        ("FP32", pa.array([[1], [2, 3], []]), [[1], [2, 3], []]),
        ("BYTES", np.array([b"ab", "é".encode()]), ["ab", "é"]),
    ],
)
def test_values_that_fit_are_exact(datatype, column, expected):
    assert convert(datatype, column) == (expected, {})


@pytest.mark.parametrize(
    ("datatype", "column", "cause"),
    [
        ("INT8", [1, 300], "300, which INT8 cannot"),
        ("UINT8", np.array([1, -1]), "-1, which UINT8 cannot"),
        ("INT64", [1, 1.5], "1.5, which INT64 cannot"),
        ("INT64", [1, float("nan")], "nan, which INT64 cannot"),
        ("INT64", Cells(pa.array(["1", "0x10"]), "."), "not a plain number"),
        ("INT64", [1, 2**63], "INT64 cannot"),
        ("BOOL", [1, 2], "2, which BOOL cannot"),
        ("FP16", [1, 1e6], "FP16 cannot"),
        ("FP32", [1, 10**400], "cannot"),
        ("FP32", pa.array([1, None]), "missing value"),
        ("FP32", [1, [[1], [1, 2]]], "unequal lengths"),
    ],
)
def test_a_value_that_would_change_is_a_fault_of_its_row_alone(datatype, column, cause):
    values, faults = convert(datatype, column)
    assert values == [1, None]
    assert list(faults) == [1]
    assert cause in faults[1]
