"""The requests of a load test: made from a model's signature, or read from a file."""

import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortserve.app.errors import UserError
from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array, Tensors, pack_strings

HEADER_LENGTH = "Inference-Header-Content-Length"
_MOST_VALUES = 1 << 28


def from_signature(inputs: Sequence[Mapping[str, Any]], rows: int, length: int) -> Tensors:
    """`inputs` is the list in the model's metadata. Integers are 0, which any table holds."""
    rng, tensors = np.random.default_rng(0), {}
    for tensor in inputs:
        # A made-up value would replace the model's own, often a table of weights.
        if tensor.get("optional"):
            continue
        name, dtype = tensor["name"], DTYPES[tensor["datatype"]]
        free = [rows] + [length] * len(tensor["shape"])
        shape = [size if size >= 0 else free[axis] for axis, size in enumerate(tensor["shape"])]
        if math.prod(shape) > _MOST_VALUES:
            raise UserError(f"'{name}' would have the shape {shape}. Lower --rows or --length.")
        if dtype.hasobject:
            tensors[name] = np.full(shape, "text", dtype)
        elif dtype.kind in "biu":
            tensors[name] = np.full(shape, "mask" in name.lower(), dtype)
        else:
            tensors[name] = np.asarray(rng.random(shape)).astype(dtype)
    return tensors


def read_arrays(path: Path) -> Tensors:
    try:
        with np.load(path) as arrays:
            tensors = {name: _native(arrays[name]) for name in arrays}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} as an .npz file of inputs: {error}") from None
    for name, array in tensors.items():
        if array.dtype not in DATATYPES:
            raise UserError(f"{path}: '{name}' is {array.dtype}, which the protocol cannot carry.")
    return tensors


def _native(array: Array) -> Array:
    return array.astype(object if array.dtype.kind == "U" else array.dtype.newbyteorder("="))


def read_bodies(path: Path) -> list[bytes]:
    """One JSON body, or several one after another, as in JSON Lines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        bodies, decoder, start = [], json.JSONDecoder(), 0
        while (start := json.decoder.WHITESPACE.match(text, start).end()) < len(text):  # type: ignore[attr-defined]
            end = decoder.raw_decode(text, start)[1]
            bodies.append(text[start:end].encode())
            start = end
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON request bodies: {error}") from None
    if not bodies:
        raise UserError(f"{path} holds no request.")
    return bodies


def encode(tensors: Tensors, binary: bool) -> tuple[bytes, dict[str, str]]:
    """The body and headers of an inference request that is answered in the same form."""
    described, blobs = [], []
    for name, array in tensors.items():
        tensor: dict[str, Any] = {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
        }
        if binary:
            blobs.append(pack_strings(array) if array.dtype.hasobject else array.tobytes())
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = array.ravel().tolist()
        described.append(tensor)
    if not binary:
        return json.dumps({"inputs": described}).encode(), {"Content-Type": "application/json"}
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(head))}
    return b"".join([head, *blobs]), headers
