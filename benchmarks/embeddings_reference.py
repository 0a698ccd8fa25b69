"""sentence-transformers behind FastAPI, in both of the ways that people write it."""

import base64
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer

app = FastAPI()
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


class Body(BaseModel):
    input: list[str]


@app.post("/threads")
def threads(body: Body) -> dict[str, Any]:
    data = [
        {"index": index, "embedding": base64.b64encode(vector.tobytes()).decode()}
        for index, vector in enumerate(model.encode(body.input))
    ]
    return {"data": data}


@app.post("/blocking")
async def blocking(body: Body) -> dict[str, Any]:
    return threads(body)
