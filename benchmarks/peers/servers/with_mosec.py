import json
import os

import model_code as code

os.environ.update(
    MOSEC_ADDRESS="127.0.0.1",
    MOSEC_PORT=str(code.PORT),
    MOSEC_TIMEOUT="120000",
    MOSEC_LOG_LEVEL="warning",
    MOSEC_MAX_REQUEST_SIZE=str(1 << 28),
)

import mosec


class Inference(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.model = code.Model()

    def deserialize(self, data):
        return code.from_binary(data) if code.BINARY else code.from_json(json.loads(data)["inputs"])

    def forward(self, data):
        return self.model.run_batch(data) if code.BATCH > 1 else self.model.run(data)

    def serialize(self, data):
        return code.to_binary(data) if code.BINARY else json.dumps(code.to_json(data)).encode()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(
        Inference, num=code.WORKERS, max_batch_size=code.BATCH, max_wait_time=1, route=code.ROUTE
    )
    server.run()
