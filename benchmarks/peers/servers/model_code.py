"""What every peer needs its user to write: decode, pad, run, split and encode.

This folder runs in the peers' own environments, and is set up through PEER_* variables.
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

PORT = int(os.environ["PEER_PORT"])
BATCH = int(os.environ["PEER_BATCH"])
WORKERS = int(os.environ["PEER_WORKERS"])
BINARY = os.environ["PEER_BINARY"] == "1"
ROUTE = "/v2/models/model/infer"
DTYPES = {"FP32": np.float32, "INT64": np.int64}


class Model:
    def __init__(self):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        if "cuda" in sys.argv:
            ort.preload_dlls()
        provider = "CUDAExecutionProvider" if "cuda" in sys.argv else "CPUExecutionProvider"
        self.session = ort.InferenceSession(os.environ["PEER_MODEL"], options, providers=[provider])
        assert self.session.get_providers()[0] == provider
        self.names = [output.name for output in self.session.get_outputs()]

    def run(self, feed):
        return dict(zip(self.names, self.session.run(None, feed), strict=True))

    def run_batch(self, feeds):
        if len(feeds) == 1:
            return [self.run(feeds[0])]
        lengths = [next(iter(feed.values())).shape[1] for feed in feeds]
        longest = max(lengths)
        if min(lengths) < longest:
            feeds = [
                {
                    name: np.pad(array, [(0, 0), (0, longest - length)])
                    for name, array in feed.items()
                }
                for feed, length in zip(feeds, lengths, strict=True)
            ]
        outputs = self.run({name: np.concatenate([f[name] for f in feeds]) for name in feeds[0]})
        return [
            {
                name: array[row : row + 1, :length] if array.ndim == 3 else array[row : row + 1]
                for name, array in outputs.items()
            }
            for row, length in enumerate(lengths)
        ]


def from_json(inputs):
    return {
        t["name"]: np.array(t["data"], DTYPES[t["datatype"]]).reshape(t["shape"]) for t in inputs
    }


def to_json(outputs):
    return {
        "model_name": "model",
        "outputs": [
            {"name": name, "datatype": "FP32", "shape": list(a.shape), "data": a.ravel().tolist()}
            for name, a in outputs.items()
        ],
    }


def from_binary(body):
    head, offset = json.JSONDecoder().raw_decode(body[:4096].decode("latin-1"))
    feed = {}
    for tensor in head["inputs"]:
        feed[tensor["name"]] = np.ndarray(tensor["shape"], DTYPES[tensor["datatype"]], body, offset)
        offset += tensor["parameters"]["binary_data_size"]
    return feed


def to_binary(outputs):
    ((name, array),) = outputs.items()
    parameters = {"binary_data_size": array.nbytes}
    tensor = {"name": name, "datatype": "FP32", "shape": array.shape, "parameters": parameters}
    return b"".join([json.dumps({"outputs": [tensor]}).encode(), np.ascontiguousarray(array).data])
