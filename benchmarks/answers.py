"""Checks an inference reply against the right answer."""

import json

import numpy as np

from ortserve.app.bench.inputs import HEADER_LENGTH
from ortserve.workers.ipc.tensors import DTYPES


def is_right(body, headers, expected, tolerance=1e-3):
    if HEADER_LENGTH in headers:
        offset = int(headers[HEADER_LENGTH])
    else:
        # Some peers cannot set the header, so the end of the JSON is found by reading it.
        offset = json.JSONDecoder().raw_decode(body.decode("latin-1"))[1]
    outputs, arrays = json.loads(body[:offset])["outputs"], {}
    for output in outputs:
        dtype = DTYPES[output["datatype"]]
        if "data" in output:
            values = np.array(output["data"], dtype)
        else:
            size = output["parameters"]["binary_data_size"]
            values = np.frombuffer(body, dtype, size // dtype.itemsize, offset)
            offset += size
        arrays[output["name"]] = values.reshape(output["shape"])
    return len(outputs) == len(expected) and are_right(arrays, expected, tolerance)


def are_right(arrays, expected, tolerance=1e-3):
    return arrays.keys() == expected.keys() and all(
        array.shape == expected[name].shape
        and np.allclose(array, expected[name], rtol=tolerance, atol=tolerance)
        for name, array in arrays.items()
    )
