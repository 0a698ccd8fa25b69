import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            inner = pb_utils.InferenceRequest(
                model_name="count_up", requested_output_names=["I"], inputs=request.inputs()
            )
            total = np.zeros(1, np.int32)
            for response in inner.exec(decoupled=True):
                if response.output_tensors():
                    total += pb_utils.get_output_tensor_by_name(response, "I").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("TOTAL", total)]))
        return responses
