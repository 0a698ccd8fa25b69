"""Converts between what travels (JSON, tensors) and what a pipeline's code holds."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ortserve.app.formats.entry import Port
from ortserve.app.protocol.ports import fits
from ortserve.workers.ipc.tensors import DTYPES, Array


def to_json(value: Any) -> Any:
    """Plain lists, dicts and scalars. Raises for a value that has no JSON form."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "biuf" else to_json(value.tolist())
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {str(to_json(key)): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [to_json(item) for item in value]
    if isinstance(value, BaseModel):
        return to_json(value.model_dump(by_alias=True))
    if dataclasses.is_dataclass(value):
        return {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return to_jsonable_python(value)


def to_array(value: Any, dtype: np.dtype[Any] | None) -> Array:
    """An array of `dtype`, with no value changed beyond rounding. Raises ValueError."""
    if dtype is not None and dtype.kind in "OU":
        strings = np.asarray(value, object)
        if not _all_strings(strings):
            raise ValueError("expected strings, in rows of equal length")
        return strings
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("its rows differ in length") from None
    # NumPy would turn [1, "a"] into two strings.
    if dtype is None and array.dtype.kind in "OU" and not _all_strings(np.asarray(value, object)):
        raise ValueError("expected only numbers, or only strings")
    if dtype is None or array.dtype == dtype:
        return array
    if array.dtype.kind in "OUSc":
        raise ValueError(f"expected numbers of type {dtype}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    kept = cast == array if dtype.kind in "biu" else np.isfinite(cast) == np.isfinite(array)
    if not kept.all():
        raise ValueError(f"it holds values that {dtype} cannot")
    return cast


def to_tensor(value: Any, port: Port) -> Array:
    """An array as model.yaml declares it. Raises ValueError."""
    if isinstance(value, bytes | bytearray) and port.datatype == "UINT8":
        value = np.frombuffer(value, np.uint8)
    elif port.datatype == "BYTES":
        value = np.frompyfunc(_bytes_as_base64, 1, 1)(np.asarray(value, object))
    array = to_array(value, DTYPES[port.datatype])
    if not array.ndim and port.shape == (1,):
        array = array[None]
    if port.shape is not None and not fits(array.shape, port.shape):
        raise ValueError(f"expected shape {list(port.shape)}, got {list(array.shape)}")
    return array


def _all_strings(items: Array) -> bool:
    return all(isinstance(item, str) for item in items.flat)


def _bytes_as_base64(item: Any) -> Any:
    return to_json(item) if isinstance(item, bytes | bytearray) else item
