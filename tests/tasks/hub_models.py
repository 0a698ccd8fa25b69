"""Folders of each task whose answers can be worked out by hand."""

import numpy as np

from tests.graphs import build, constant, node, tensor
from tests.models.layouts import write

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "ada", "##m", "met", "who", "?"]
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {word: n for n, word in enumerate(WORDS)},
    },
}
TOKENS = [tensor(name, "INT64", ["batch", "length"]) for name in ("input_ids", "attention_mask")]
LOOKUP = node("Gather", ["table", "input_ids"], ["tokens"])
UPLOADS = """
async def predict(models, file_in: bytes, more: list[bytes] = [], note: str = "", top: int = 1):
    return [file_in.hex(), [each.hex() for each in more], note, top]
"""


def table(width, **rows):
    rows = {name.replace("_", "#"): row for name, row in rows.items()}
    return constant("table", [rows.get(word, [0] * width) for word in WORDS])


def text_model(folder, architecture, graph, *labels):
    config = {"architectures": [architecture], "max_position_embeddings": 16}
    config["id2label"] = dict(enumerate(labels))
    return write(folder, {"model.onnx": graph, "config.json": config, "tokenizer.json": TOKENIZER})


def counter(folder, *labels, **rows):
    """Each label's logit is the sum of its words' values."""
    nodes = [LOOKUP, node("ReduceSum", ["tokens", "axis"], ["logits"], keepdims=0)]
    width = len(next(iter(rows.values())))
    constants = [table(width, **rows), constant("axis", [1], np.int64)]
    graph = build(nodes, TOKENS, [tensor("logits", "FP32", ["batch", width])], constants)
    return text_model(folder, "BertForSequenceClassification", graph, *labels)


def names(folder):
    nodes = [node("Gather", ["table", "input_ids"], ["logits"])]
    weights = table(3, ada=[0, 30, 0], __m=[0, 0, 30])
    graph = build(nodes, TOKENS, [tensor("logits", "FP32", ["batch", "length", 3])], [weights])
    return text_model(folder, "BertForTokenClassification", graph, "O", "B-PER", "I-PER")


def masked(folder, files=()):
    """A token's logits are its own row of a table. Its mask is "?"."""
    rows = {"?": [0, 0, 0, 0, 2, 1, 0, 0, 0, 0, 0], "ada": [-1] * 6 + [3] + [-1] * 4}
    nodes = [node("Gather", ["table", "input_ids"], ["logits"])]
    outputs = [tensor("logits", "FP32", ["batch", "length", len(WORDS)])]
    graph = build(nodes, TOKENS, outputs, [table(len(WORDS), **rows)])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = [
        {"id": WORDS.index(w), "content": w, "special": True} | flags for w in (*WORDS[:4], "?")
    ]
    config = {"architectures": ["BertForMaskedLM"], "max_position_embeddings": 16}
    usual = {
        "model.onnx": graph,
        "config.json": config | {"vocab_size": len(WORDS)},
        "tokenizer.json": TOKENIZER | {"added_tokens": special},
        "tokenizer_config.json": {"mask_token": "?"},
    }
    return write(folder, usual | dict(files))


def sparse(folder, **pooling):
    kinds = {"MLMTransformer": "", "SpladePooling": "1_SpladePooling"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds.items()]
    pooling = {"pooling_strategy": "max", "activation_function": "relu"} | pooling
    return masked(folder, {"modules.json": modules, "1_SpladePooling/config.json": pooling})


def reader(folder):
    """The answer is always Ada."""
    outputs = ("start_logits", "end_logits")
    nodes = [node("Gather", ["table", "input_ids"], [name]) for name in outputs]
    weights = constant("table", [30 * (word == "ada") for word in WORDS])
    graph = build(
        nodes, TOKENS, [tensor(n, "FP32", ["batch", "length"]) for n in outputs], [weights]
    )
    return text_model(folder, "BertForQuestionAnswering", graph)


def decoder(folder):
    """An embedding model that was exported with a key-value cache."""
    past, present = "past_key_values.0.key", "present.0.key"
    nodes = [
        node("Gather", ["table", "input_ids"], ["last_hidden_state"]),
        node("Identity", [past], [present]),
    ]
    inputs = [*TOKENS, tensor(past, "FP32", ["batch", 2, "past", 4])]
    outputs = [
        tensor("last_hidden_state", "FP32", ["batch", "length", 2]),
        tensor(present, "FP32", ["batch", 2, "past", 4]),
    ]
    graph = build(nodes, inputs, outputs, [table(2, good=[3, 0], bad=[0, 4])])
    return write(text_model(folder, "Qwen3Model", graph), {"model.yaml": "pooling: mean"})


def colours(folder, manifest="", **settings):
    """Each logit is a channel's mean, from -1 to 1."""
    nodes = [node("ReduceMean", ["pixel_values"], ["logits"], axes=[2, 3], keepdims=0)]
    inputs = [tensor("pixel_values", "FP32", ["batch", 3, "height", "width"])]
    config = {"architectures": ["ViTForImageClassification"], "model_type": "vit"}
    files = {
        "model.onnx": build(nodes, inputs, [tensor("logits", "FP32", ["batch", 3])]),
        "config.json": config | {"id2label": dict(enumerate(["red", "green", "blue"]))},
        "preprocessor_config.json": {"size": 4, **settings},
    }
    return write(folder, files | ({"model.yaml": manifest} if manifest else {}))


def detector(folder):
    """Every picture has a cat in its middle, half as wide and as high as itself."""
    nodes = [
        node("ReduceMean", ["pixel_values"], ["means"], axes=[2, 3], keepdims=0),
        node("MatMul", ["means", "zeros"], ["flat"]),
        node("Unsqueeze", ["flat", "last"], ["nothing"]),
        node("Add", ["nothing", "cat"], ["logits"]),
        node("Add", ["nothing", "middle"], ["pred_boxes"]),
    ]
    constants = [constant("zeros", [[0]] * 3), constant("last", [2], np.int64)]
    constants += [constant("cat", [9, 0]), constant("middle", [0.5] * 4)]
    inputs = [tensor("pixel_values", "FP32", ["batch", 3, "height", "width"])]
    outputs = [tensor("logits", "FP32", ["batch", 1, 2])]
    outputs += [tensor("pred_boxes", "FP32", ["batch", 1, 4])]
    config = {"architectures": ["DetrForObjectDetection"], "model_type": "detr"}
    files = {
        "model.onnx": build(nodes, inputs, outputs, constants),
        "config.json": config | {"id2label": {0: "cat"}},
        "preprocessor_config.json": {"size": {"height": 8, "width": 8}},
    }
    return write(folder, files)
