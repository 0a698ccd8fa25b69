import json
import os

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args.pop("model_config"))
        self.facts = args | {
            "model_repository": os.path.basename(args["model_repository"]),
            "model_dir": os.path.basename(pb_utils.get_model_dir()),
            "greeting": config["parameters"]["greeting"]["string_value"],
            "groups": [(g["name"], g["kind"], g["count"]) for g in config["instance_group"]],
            "decoupled": pb_utils.using_decoupled_model_transaction_policy(config),
        }
        pb_utils.Logger.log_info("introspect is ready")

    def execute(self, requests):
        responses = []
        for request in requests:
            (x,) = request.inputs()
            facts = self.facts | {
                "id": request.request_id(),
                "parameters": json.loads(request.parameters()),
                "wanted": sorted(request.requested_output_names() & {"FACTS", "OTHER"}),
                "trace": request.trace().get_context(),
                "text": pb_utils.Tensor("T", np.array(["é"], object)).as_numpy().tolist(),
                "type": pb_utils.TRITON_STRING_TO_NUMPY["TYPE_FP16"].__name__,
                "input": [x.name(), x.is_cpu(), list(x.shape())],
                "sequence": [request.correlation_id(), request.flags()],
                "cancelled": request.is_cancelled(),
            }
            responses.append(
                pb_utils.InferenceResponse(
                    [
                        pb_utils.Tensor(
                            "FACTS", np.array([json.dumps(facts, sort_keys=True)], object)
                        )
                    ]
                )
            )
        return responses
