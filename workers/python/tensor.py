"""`pb_utils.Tensor`, and the names and numbers that Triton gives to datatypes."""

from typing import Any

import numpy as np

from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array
from ortserve.workers.python.errors import Partial, TritonModelException, UnsupportedFeature

# In the order of TRITONSERVER_DataType, which counts from 1.
_NUMBERED = list(DTYPES)[:12] + ["BYTES", "BF16"]  # noqa: RUF005
_DLPACK_CPU = 1
TRITON_STRING_TO_NUMPY = {
    f"TYPE_{'STRING' if name == 'BYTES' else name}": dtype.type for name, dtype in DTYPES.items()
}


class Tensor(Partial):
    def __init__(self, name: str, numpy_array: Array) -> None:
        if not name or not isinstance(name, str):
            raise TritonModelException("Tensor name cannot be an empty string.")
        if not isinstance(numpy_array, np.ndarray | np.generic):
            raise TypeError(f"tensor {name!r} must be a NumPy array")
        array = self._given = np.asarray(numpy_array)
        if array.dtype.kind in "OSU":
            items = [i if isinstance(i, bytes) else str(i).encode() for i in array.ravel().tolist()]
            array = np.array(list(map(bytes, items)), object).reshape(array.shape)
        elif array.dtype not in DATATYPES:
            raise TritonModelException(f"tensor {name!r}: NumPy's {array.dtype} is not supported")
        # What is sent, in which every string is bytes.
        self._name, self._array = name, array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._given

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        source = tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor)
        try:
            return Tensor(name, np.from_dlpack(source))
        except (BufferError, RuntimeError) as error:
            raise UnsupportedFeature(
                f"Tensor.from_dlpack of GPU memory or BF16 ({error})"
            ) from None


class _Capsule:
    """NumPy takes an object that makes a capsule, where older code passes the capsule itself."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return DTYPES[_NUMBERED[data_type - 1]].type


def numpy_to_triton_type(data_type: Any) -> int:
    dtype = np.dtype(data_type)
    return _NUMBERED.index("BYTES" if dtype.kind == "S" else DATATYPES[dtype]) + 1
