import numpy as np
import triton_python_backend_utils as pb_utils
from spelling import backwards


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()
            outputs = [
                pb_utils.Tensor(
                    "REVERSED", np.array([[backwards(row[0])] for row in texts], object)
                ),
                pb_utils.Tensor("LENGTH", np.array([[len(row[0])] for row in texts], np.int64)),
            ]
            if suffix := pb_utils.get_input_tensor_by_name(request, "SUFFIX"):
                outputs.append(
                    pb_utils.Tensor("SUFFIXED", (texts + suffix.as_numpy()).astype(np.bytes_))
                )
            responses.append(pb_utils.InferenceResponse(output_tensors=outputs))
        return responses
