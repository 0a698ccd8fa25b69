import asyncio
import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
# It comes first, so that the text's first token is predicted too.
START = TOKENIZER.token_to_id("<|endoftext|>")
MAX_TOKENS = 1023


async def predict(models: Any, text: Annotated[str, Field(max_length=100_000)]) -> float:
    """The perplexity of a text under GPT-2: the lower, the more natural its English."""
    tokens = (await asyncio.to_thread(TOKENIZER.encode, text)).ids
    if not 1 <= len(tokens) <= MAX_TOKENS:
        raise ValueError(f"text has {len(tokens)} tokens, and must have 1 to {MAX_TOKENS}")
    ids = [START, *tokens]
    outputs = await models["gpt2"](input_ids=[ids], attention_mask=[[1] * len(ids)])
    return math.exp(outputs["loss"][0])
