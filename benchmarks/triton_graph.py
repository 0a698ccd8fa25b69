"""The `model.py` that stands in for Triton's ONNX Runtime backend: one run for each batch."""

from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        graph = Path(args["model_repository"], args["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.names = [output.name for output in self.session.get_outputs()]

    def execute(self, requests):
        feeds = [{t.name(): t.as_numpy() for t in request.inputs()} for request in requests]
        feed = feeds[0]
        if len(feeds) > 1:
            feed = {name: np.concatenate([each[name] for each in feeds]) for name in feed}
        outputs = list(zip(self.names, self.session.run(self.names, feed), strict=True))
        responses, end = [], 0
        for each in feeds:
            start, end = end, end + len(next(iter(each.values())))
            tensors = [pb_utils.Tensor(name, array[start:end]) for name, array in outputs]
            responses.append(pb_utils.InferenceResponse(tensors))
        return responses
