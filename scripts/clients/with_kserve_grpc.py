"""Calls the server at argv[1], a host and port, through KServe's own gRPC client."""

import asyncio
import sys

import grpc
import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest


async def main(address):
    async with InferenceGRPCClient(address) as client:
        assert await client.is_server_live() and await client.is_server_ready()
        assert await client.is_model_ready("triple")
        assert not await client.is_model_ready("nothing")
        for binary in (False, True):
            tensor = InferInput("x", [1, 2], "FP32")
            tensor.set_data_from_numpy(np.array([[1, 2]], np.float32), binary_data=binary)
            reply = await client.infer(InferRequest("triple", [tensor], request_id="first"))
            assert (reply.id, reply.outputs[0].as_numpy().tolist()) == ("first", [[3, 6]])
        tensors = [
            InferInput("features", [1, 2], "FP32", [1.5, 2]),
            InferInput("count", [1], "INT64", [2**60]),
            InferInput("label", [1], "BYTES", ["茶"]),
        ]
        reply = await client.infer(InferRequest("tally", tensors))
        answers = [output.as_numpy().tolist() for output in reply.outputs]
        assert answers == [[[3, 4]], [2**60 + 1], ["茶".encode()]], answers
        try:
            await client.infer(InferRequest("nothing", tensors))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.NOT_FOUND
        else:
            raise AssertionError("an unknown model answered")


asyncio.run(main(sys.argv[1]))
