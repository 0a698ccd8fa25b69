import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        outputs = [pb_utils.get_output_config_by_name(config, n) for n in ("SUM", "DIFFERENCE")]
        self.types = [pb_utils.triton_string_to_numpy(output["data_type"]) for output in outputs]

    def execute(self, requests):
        responses = []
        for request in requests:
            a, b = (
                pb_utils.get_input_tensor_by_name(request, "A").as_numpy(),
                pb_utils.get_input_tensor_by_name(request, "B").as_numpy(),
            )
            responses.append(
                pb_utils.InferenceResponse(
                    [
                        pb_utils.Tensor("SUM", (a + b).astype(self.types[0])),
                        pb_utils.Tensor("DIFFERENCE", (a - b).astype(self.types[1])),
                    ]
                )
            )
        return responses
