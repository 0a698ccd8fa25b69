import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for _ in requests:
            responses.append(
                pb_utils.InferenceResponse(
                    [pb_utils.Tensor("FACTS", np.array(["the first"], object))]
                )
            )
        return responses
