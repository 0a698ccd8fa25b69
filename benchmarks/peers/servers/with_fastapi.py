"""The fixed baseline, never tuned: a `def` route with pydantic bodies. Or its `async def` form."""

import sys
from typing import Annotated

import model_code as code
import uvicorn
from fastapi import Body, FastAPI, Response
from pydantic import BaseModel


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[float] | list[int]


class InferRequest(BaseModel):
    inputs: list[Tensor]


class InferResponse(BaseModel):
    model_name: str
    outputs: list[Tensor]


app, model = FastAPI(), code.Model()


def infer(request: InferRequest) -> InferResponse:
    feed = code.from_json(map(dict, request.inputs))
    return InferResponse(**code.to_json(model.run(feed)))


async def infer_on_the_loop(request: InferRequest) -> InferResponse:
    return infer(request)


def infer_binary(body: Annotated[bytes, Body()]):
    return Response(code.to_binary(model.run(code.from_binary(body))))


route = infer_binary if code.BINARY else infer_on_the_loop if "async" in sys.argv else infer
app.post(code.ROUTE)(route)
uvicorn.run(app, host="127.0.0.1", port=code.PORT, access_log=False, log_level="warning")
