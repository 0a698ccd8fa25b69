import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            responses.append(
                pb_utils.InferenceResponse(
                    [pb_utils.Tensor("Y", sum(tensor.as_numpy() for tensor in request.inputs()))]
                )
            )
        return responses
