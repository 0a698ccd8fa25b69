import litserve
import model_code as code
from fastapi import Request, Response


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = code.Model()

    def decode_request(self, request: Request):
        if code.BINARY:
            return code.from_binary(request["body"].file.read())
        return code.from_json(request["inputs"])

    def batch(self, inputs):
        return inputs

    def predict(self, inputs):
        return self.model.run_batch(inputs) if code.BATCH > 1 else self.model.run(inputs)

    def unbatch(self, output):
        return output

    def encode_response(self, output):
        return Response(code.to_binary(output)) if code.BINARY else code.to_json(output)


if __name__ == "__main__":
    wait = 0.001 if code.BATCH > 1 else 0.0
    api = Api(api_path=code.ROUTE, max_batch_size=code.BATCH, batch_timeout=wait)
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=code.WORKERS, timeout=120
    )
    server.run(host="127.0.0.1", port=code.PORT, log_level="warning", generate_client_file=False)
