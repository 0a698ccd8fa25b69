"""Builds requests and reads responses byte by byte, without any client library."""

import json
import struct

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

HEADER_LENGTH = "Inference-Header-Content-Length"

NUMPY_TYPES = {
    "BOOL": "?",
    "UINT8": "<u1",
    "UINT16": "<u2",
    "UINT32": "<u4",
    "UINT64": "<u8",
    "INT8": "<i1",
    "INT16": "<i2",
    "INT32": "<i4",
    "INT64": "<i8",
    "FP16": "<f2",
    "FP32": "<f4",
    "FP64": "<f8",
    "BYTES": "O",
}


def f32(values):
    return np.array(values, dtype="<f4")


def client_input(name, array, binary=True):
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=binary)
    return tensor


def json_input(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def binary_input(name, datatype, shape, size):
    parameters = {"binary_data_size": size}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


def wanted(name, **parameters):
    return {"name": name, "parameters": parameters} if parameters else {"name": name}


def pack_strings(items):
    return b"".join(struct.pack("<I", len(item)) + item for item in items)


def unpack_strings(blob):
    items = []
    while blob:
        (size,) = struct.unpack_from("<I", blob)
        assert len(blob) >= 4 + size, "a BYTES element runs past the end of its tensor"
        items.append(blob[4 : 4 + size])
        blob = blob[4 + size :]
    return items


def infer_path(model):
    return f"/v2/models/{model}/infer"


def encode(inputs, blob=None, **fields):
    """Return the body and headers of a request; `blob` is its binary section."""
    head = json.dumps({"inputs": inputs, **fields}).encode()
    if blob is None:
        return head, {"Content-Type": "application/json"}
    return head + blob, {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(head))}


def infer(http, model, inputs, blob=None, headers=None, **fields):
    body, standard = encode(inputs, blob, **fields)
    return http.post(infer_path(model), content=body, headers={**standard, **(headers or {})})


class Answer:
    """A successful inference response, checked for self-consistency as it is read."""

    def __init__(self, response):
        assert response.status_code == 200, response.text
        body = response.content
        offset = int(response.headers.get(HEADER_LENGTH, len(body)))
        self.json = json.loads(body[:offset].decode())
        self.arrays = {}
        self.binary = set()
        for output in self.json["outputs"]:
            name, datatype = output["name"], output["datatype"]
            size = output.get("parameters", {}).get("binary_data_size")
            assert name not in self.arrays, f"{name} was returned twice"
            assert (size is None) == ("data" in output), "need data or binary_data_size, not both"
            if size is None:
                values = output["data"]
                if datatype == "BYTES":
                    values = [text.encode() for text in np.ravel(np.array(values, dtype="O"))]
            else:
                blob = body[offset : offset + size]
                offset += size
                self.binary.add(name)
                if datatype == "BYTES":
                    values = unpack_strings(blob)
                else:
                    values = np.frombuffer(blob, NUMPY_TYPES[datatype])
            self.arrays[name] = np.array(values, NUMPY_TYPES[datatype]).reshape(output["shape"])
        assert offset == len(body), "the declared sizes do not add up to the body"

    def __getitem__(self, name):
        return self.arrays[name].tolist()


def assert_same(actual, expected):
    """Equal values, shape and dtype; NaN equals NaN."""
    np.testing.assert_array_equal(actual, expected, strict=True)


def error_message(response):
    """The text of an error response, whatever its status class."""
    assert response.status_code >= 400, f"accepted with {response.status_code}: {response.text}"
    message = response.json()["error"]
    assert isinstance(message, str) and message.strip()
    return message


def assert_refused(response, mentions=None):
    """Any 4xx with an error body. Wording is free, apart from naming `mentions`."""
    message = error_message(response)
    if mentions:
        assert mentions in message
    assert response.status_code < 500, message
