"""transformers' pipeline behind FastAPI, in both of the ways that people write it."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from transformers import pipeline

app = FastAPI()
classify = pipeline(
    model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    task="text-classification",
    device="cpu",
)


class Body(BaseModel):
    inputs: str


@app.post("/threads")
def threads(body: Body) -> Any:
    return [classify(body.inputs)]


@app.post("/blocking")
async def blocking(body: Body) -> Any:
    return threads(body)
