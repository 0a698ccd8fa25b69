"""Calls the server at argv[1] through KServe's own REST client, with both of its protocols."""

import asyncio
import sys

import httpx
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def main(url):
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        assert await client.is_server_live(url)
        assert await client.is_model_ready(url, "triple")
        reply = await client.infer(url, {"instances": [[1, 2]]}, model_name="triple")
        assert reply == {"predictions": [[3, 6]]}
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, "triple")
        assert not await client.is_model_ready(url, "nothing")
        for binary in (False, True):
            tensor = InferInput("x", [1, 2], "FP32")
            tensor.set_data_from_numpy(np.array([[1, 2]], np.float32), binary_data=binary)
            request = InferRequest("triple", [tensor], parameters={"binary_data_output": binary})
            reply = await client.infer(url, request, model_name="triple")
            assert reply.outputs[0].as_numpy().tolist() == [[3, 6]]
        try:
            await client.infer(url, request, model_name="nothing")
        except httpx.HTTPStatusError as error:
            assert "nothing" in str(error).replace(str(error.request.url), "")
        else:
            raise AssertionError("an unknown model answered")


asyncio.run(main(sys.argv[1]))
