import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            inner = pb_utils.InferenceRequest(
                model_name=pb_utils.get_input_tensor_by_name(request, "MODEL")
                .as_numpy()[0]
                .decode(),
                requested_output_names=["y"],
                inputs=[
                    pb_utils.Tensor("x", pb_utils.get_input_tensor_by_name(request, "X").as_numpy())
                ],
            ).exec()
            if inner.has_error():
                responses.append(pb_utils.InferenceResponse(error=inner.error()))
                continue
            y = pb_utils.get_output_tensor_by_name(inner, "y").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", y + 1)]))
        return responses
