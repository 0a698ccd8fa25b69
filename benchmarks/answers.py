"""Checks an inference reply against the right answer."""

import json

import numpy as np

from app.bench.inputs import HEADER_LENGTH
from workers.ipc.tensors import DTYPES


def is_right(body, headers, expected, tolerance=1e-3):
    if HEADER_LENGTH in headers:
        offset = int(headers[HEADER_LENGTH])
    else:
        # Some peers cannot set the header, so the end of the JSON is found by reading it.
        offset = json.JSONDecoder().raw_decode(body.decode("latin-1"))[1]
    outputs = json.loads(body[:offset])["outputs"]
    for output in outputs:
        dtype, right = DTYPES[output["datatype"]], expected[output["name"]]
        if "data" in output:
            values = np.array(output["data"], dtype)
        else:
            size = output["parameters"]["binary_data_size"]
            values, offset = (
                np.frombuffer(body, dtype, size // dtype.itemsize, offset),
                offset + size,
            )
        if tuple(output["shape"]) != right.shape:
            return False
        if not np.allclose(values, right.ravel(), rtol=tolerance, atol=tolerance):
            return False
    return len(outputs) == len(expected)
