import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            files = pb_utils.get_input_tensor_by_name(request, "FILE").as_numpy()[:, 0]
            if any(len(file) != 3 for file in files):
                error = pb_utils.TritonError("not an image", pb_utils.TritonError.INVALID_ARG)
                responses.append(pb_utils.InferenceResponse(error=error))
                continue
            responses.append(
                pb_utils.InferenceResponse(
                    [
                        pb_utils.Tensor(
                            "PIXELS", np.array([list(file) for file in files], np.float32)
                        )
                    ]
                )
            )
        return responses
