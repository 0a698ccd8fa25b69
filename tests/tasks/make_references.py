"""Rewrites references.npz from the original models.

In an environment with sentence-transformers: python -m tests.tasks.make_references
"""

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.tasks.texts import DOCUMENTS, LONG_QUERY, QUERY, REFERENCES, TEXTS

embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
# The ONNX export has no sentence_bert_config.json, so its limit is the tokenizer's.
embedder.max_seq_length = 512
reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
np.savez(
    REFERENCES,
    vectors=embedder.encode(TEXTS, batch_size=1),
    tokens=[len(ids) for ids in embedder.tokenizer(TEXTS, truncation=True)["input_ids"]],
    scores=reranker.predict([(QUERY, text) for text in DOCUMENTS], batch_size=1),
    long_query_scores=reranker.predict([(LONG_QUERY, text) for text in DOCUMENTS], batch_size=1),
)
