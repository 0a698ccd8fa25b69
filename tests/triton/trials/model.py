"""Does what its input says. Y is X, unless the order gives it another meaning."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.notes = Path(os.environ["NOTES"])
        self.name = args["model_name"]
        self.kept = None
        self.numbered = 0

    def execute(self, requests):
        self.batch = len(requests)
        return [self.answer(request) for request in requests]

    def answer(self, request):
        order = pb_utils.get_input_tensor_by_name(request, "ORDER").as_numpy().item().decode()
        x = pb_utils.get_input_tensor_by_name(request, "X")
        y = getattr(self, order)(request, x.as_numpy())
        tensor = pb_utils.Tensor("Y", x.as_numpy() if y is None else np.asarray(y, np.float32))
        return pb_utils.InferenceResponse([tensor], parameters={"batch": self.batch})

    def echo(self, request, x):
        pass

    def block(self, request, x):
        """Until the file `go` exists, holding the interpreter as native code may."""
        (self.notes / "blocked").touch()
        while not (self.notes / "go").exists():
            ctypes.PyDLL(None).usleep(50_000)

    def meet(self, request, x):
        """Returns only if two models are here at once."""
        (self.notes / f"met {self.name}").touch()
        while len(list(self.notes.glob("met *"))) < 2 and not request.is_cancelled():
            time.sleep(0.01)

    def until_cancelled(self, request, x):
        while not request.is_cancelled():
            time.sleep(0.01)
        (self.notes / "cancelled").touch()

    def number(self, request, x):
        self.numbered += 1
        return [[self.numbered]]

    def call_twice(self, request, x):
        for _ in range(2):
            inputs = [pb_utils.Tensor("x", x)]
            response = pb_utils.InferenceRequest(model_name="split", inputs=inputs).exec()
            x = pb_utils.get_output_tensor_by_name(response, "y").as_numpy()
        return x

    def crash(self, request, x):
        os._exit(3)

    def keep(self, request, x):
        earlier, self.kept = self.kept, x[:, 1:] if x.size > 1 else None
        return earlier

    def through_dlpack(self, request, x):
        capsule = pb_utils.Tensor("X", x * 2).to_dlpack()
        return np.from_dlpack(pb_utils.Tensor.from_dlpack("Y", capsule))

    def ask_readiness(self, request, x):
        return [[pb_utils.is_model_ready("first"), pb_utils.is_model_ready("first", "9")]]

    def count(self, request, x):
        pb_utils.MetricFamily(name="requests")

    def reveal(self, request, x):
        raise OSError("/a/secret/path")

    def finalize(self):
        (self.notes / f"finalized {self.name}").touch()
