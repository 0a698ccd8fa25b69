import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            responses.append(
                pb_utils.InferenceResponse(
                    [
                        pb_utils.Tensor(
                            "Y", -pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
                        )
                    ]
                )
            )
        return responses
