import asyncio

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        for request in requests:
            await asyncio.sleep(0)
            square = pb_utils.Tensor(
                "Y", pb_utils.get_input_tensor_by_name(request, "X").as_numpy() ** 2
            )
            request.get_response_sender().send(
                pb_utils.InferenceResponse([square]), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            )
