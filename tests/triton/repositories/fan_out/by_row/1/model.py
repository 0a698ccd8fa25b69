import asyncio

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        responses = []
        for request in requests:
            calls = [
                pb_utils.InferenceRequest(
                    model_name="triple",
                    requested_output_names=["y"],
                    inputs=[pb_utils.Tensor("x", row[None])],
                ).async_exec()
                for row in pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            ]
            answers = await asyncio.gather(*calls)
            rows = [
                pb_utils.get_output_tensor_by_name(answer, "y").as_numpy() for answer in answers
            ]
            responses.append(
                pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.concatenate(rows))])
            )
        return responses
