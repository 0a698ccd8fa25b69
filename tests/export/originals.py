"""The smallest transformers of each task, with seeded weights, and what they are asked."""

import zlib

import numpy as np
import torch
import transformers as hf

CASED, BYTE_LEVEL = "dslim/bert-base-NER", "FacebookAI/roberta-base"
LAYERS = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}
TEXTS = [
    "Angela Merkel's visit to São Paulo was unremarkable.",
    "Hi",
    "  Zoë,\tof 北京大学 ☃man,\n\nleft İstanbul 😀 on 3.14… ",
    "Antidisestablishmentarianism, said the Wolverhampton quartermaster. " * 9,
]
CONTEXT = (
    "The lighthouse at Skerryvore was finished in 1844 by Alan Stevenson, an uncle of the "
    "novelist. Its granite came from Mull, and was dressed at Hynish on Tiree. Zoë's café is not "
    "far away. "
) * 3
QUESTIONS = [
    ("Who built it?", CONTEXT[:95], {}),
    ("Where did the granite come from?", CONTEXT, {}),
    ("When?", CONTEXT, {"top_k": 4, "doc_stride": 7, "max_seq_len": 40}),
    ("Who?", CONTEXT, {"top_k": 3, "align_to_words": False, "max_answer_len": 3}),
    ("Why?", "Nobody knows why.", {"top_k": 3, "handle_impossible_answer": True}),
]


def labelled(*names):
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def seeded(model, spread=0.5):
    """The same under every release. As initialised, all labels would score nearly alike."""
    for name, weights in model.named_parameters():
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, spread, weights.shape)
        is_gain = weights.ndim == 1 and name.endswith("weight")
        values *= 0.2 if weights.ndim == 1 else 1
        weights.data = torch.tensor(values + is_gain, dtype=torch.float32)
    return model.eval()


def save_text(folder, kind, tokenizer=CASED, **settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer, model_max_length=64)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 66}
    seeded(kind(kind.config_class(**LAYERS, **sizes, **settings))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
