import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            how = pb_utils.get_input_tensor_by_name(request, "HOW").as_numpy()[0].decode()
            if how == "raise":
                raise ValueError("no good")
            if how == "exception":
                raise pb_utils.TritonModelException("no good")
            if how == "too few":
                return []
            if how == "fine":
                responses.append(
                    pb_utils.InferenceResponse([pb_utils.Tensor("OK", np.array([True]))])
                )
            else:
                code = [] if how == "plain" else [getattr(pb_utils.TritonError, how)]
                error = pb_utils.TritonError("no good", *code)
                responses.append(pb_utils.InferenceResponse(output_tensors=[], error=error))
        return responses
