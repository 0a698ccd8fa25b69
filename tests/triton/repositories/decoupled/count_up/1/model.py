import threading

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            count = pb_utils.get_input_tensor_by_name(request, "N").as_numpy()[0]
            threading.Thread(target=self.count, args=(request.get_response_sender(), count)).start()

    def count(self, sender, count):
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        if count < 0:
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("negative")), final)
            return
        value = np.zeros(1, np.int32)
        for value[0] in range(count):
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("I", value)]))
        sender.send(flags=final)
