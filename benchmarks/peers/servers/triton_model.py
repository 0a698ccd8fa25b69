"""The model.py of Triton's Python backend."""

import os
import sys

sys.path[:0] = os.environ["PEER_PATH"].split(os.pathsep)

import model_code as code
import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        self.model = code.Model()

    def execute(self, requests):
        feeds = [{t.name(): t.as_numpy() for t in request.inputs()} for request in requests]
        return [
            triton.InferenceResponse(
                [triton.Tensor(name, np.ascontiguousarray(a)) for name, a in outputs.items()]
            )
            for outputs in self.model.run_batch(feeds)
        ]
