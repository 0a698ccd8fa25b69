"""Rewrites references.npz and saved_settings.json from the original models.

In an environment with sentence-transformers: python -m tests.tasks.make_references
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.tasks import saved_settings
from tests.tasks.texts import DOCUMENTS, LONG_QUERY, QUERY, REFERENCES, TEXTS

embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
np.savez(
    REFERENCES,
    vectors=embedder.encode(TEXTS, batch_size=1),
    tokens=[
        len(ids) for ids in embedder.tokenizer(TEXTS, truncation=True, max_length=256)["input_ids"]
    ],
    scores=reranker.predict([(QUERY, text) for text in DOCUMENTS], batch_size=1),
    long_query_scores=reranker.predict([(LONG_QUERY, text) for text in DOCUMENTS], batch_size=1),
)


def fed(case):
    """The tensors that the library gives the transformer, for each text by itself."""
    source = saved_settings.CASES[case][0]
    with tempfile.TemporaryDirectory() as name:
        folder = saved_settings.write_case(case, Path(name))
        (folder / "model.safetensors").symlink_to(hf_hub_download(source, "model.safetensors"))
        pairs = source == saved_settings.MARCO
        model = (CrossEncoder if pairs else SentenceTransformer)(name, device="cpu")
    prompt = model.prompts.get(model.default_prompt_name)
    rows = [model.preprocess([text], prompt=prompt) for text in saved_settings.texts(case)]
    names = ("input_ids", "token_type_ids")
    return [{name: row[name][0].tolist() for name in names if name in row} for row in rows]


lines = (f"{json.dumps(case)}: {json.dumps(fed(case))}" for case in saved_settings.CASES)
saved_settings.TOKENS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
