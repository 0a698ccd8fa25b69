"""Datatypes by their wire names, and the byte form of string tensors."""

import math
import struct
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Tensors: TypeAlias = dict[str, Array]

# A BYTES tensor is an object array of `str`: ONNX Runtime misreads every other form. Only for
# Python models and ensembles may an element that is not UTF-8 be `bytes`.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "UINT8": np.dtype("<u1"),
    "UINT16": np.dtype("<u2"),
    "UINT32": np.dtype("<u4"),
    "UINT64": np.dtype("<u8"),
    "INT8": np.dtype("<i1"),
    "INT16": np.dtype("<i2"),
    "INT32": np.dtype("<i4"),
    "INT64": np.dtype("<i8"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES: dict[np.dtype[Any], str] = {dtype: name for name, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")


def pack_strings(strings: Array) -> bytes:
    """Each element as a four-byte little-endian length, then its UTF-8."""
    encoded = [text if type(text) is bytes else text.encode() for text in strings.ravel()]
    return b"".join(_LENGTH.pack(len(item)) + item for item in encoded)


def unpack_bytes(packed: bytes | memoryview, most: float = math.inf) -> list[bytes]:
    """The elements that `pack_strings` wrote. Raises ValueError for anything else."""
    items: list[bytes] = []
    end = 0
    while end < len(packed):
        if len(items) > most:
            raise ValueError("it has more elements than its shape holds")
        start = end + _LENGTH.size
        end = start + int.from_bytes(packed[end:start], "little")
        if end > len(packed):
            raise ValueError(f"element {len(items)} runs past the end of the tensor")
        items.append(bytes(packed[start:end]))
    return items


def unpack_strings(
    packed: bytes | memoryview, *, any_bytes: bool = False, most: float = math.inf
) -> Array:
    """As a flat array of text. With `any_bytes`, an element that is not UTF-8 stays as it is."""
    items: list[Any] = unpack_bytes(packed, most)
    for index, item in enumerate(items):
        try:
            items[index] = item.decode()
        except UnicodeDecodeError:
            if not any_bytes:
                raise ValueError(f"element {index} is not UTF-8") from None
    return np.array(items, dtype=object)
