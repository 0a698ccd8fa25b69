import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            best = pb_utils.get_input_tensor_by_name(request, "SCORES").as_numpy().argmax(axis=1)
            responses.append(
                pb_utils.InferenceResponse(
                    [
                        pb_utils.Tensor(
                            "NAME", np.array(["red", "green", "blue"], object)[best, None]
                        )
                    ]
                )
            )
        return responses
