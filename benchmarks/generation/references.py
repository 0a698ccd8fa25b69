"""transformers' `generate` behind FastAPI.

MODEL is the folder of the export, and ORIGINAL its Hub name. Each loads when first asked.
"""

import os
from functools import cache
from typing import Any

import transformers
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()
MODEL, ORIGINAL = os.environ["MODEL"], os.environ["ORIGINAL"]
PAIRED = transformers.AutoConfig.from_pretrained(ORIGINAL).is_encoder_decoder
tokenizer = transformers.AutoTokenizer.from_pretrained(ORIGINAL)


class Body(BaseModel):
    prompt: str
    max_tokens: int


@cache
def original() -> Any:
    kind = transformers.AutoModelForSeq2SeqLM if PAIRED else transformers.AutoModelForCausalLM
    return kind.from_pretrained(ORIGINAL)


def complete(model: Any, body: Body) -> dict[str, Any]:
    inputs = tokenizer(body.prompt, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=body.max_tokens, do_sample=False)
    tokens = written[0, 1 if PAIRED else inputs.input_ids.shape[1] :]
    text = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return {"choices": [{"text": text}], "usage": {"completion_tokens": len(tokens)}}


@app.post("/transformers")
def by_transformers(body: Body) -> dict[str, Any]:
    return complete(original(), body)


@app.post("/ready")
def ready() -> None:
    pass
