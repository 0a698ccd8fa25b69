"""The real cross-encoder without PyTorch: its weights, in the graph of a model of equal shape."""

import shutil

import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from safetensors.numpy import load_file

from tests.graphs import constant, node, save, tensor

SOURCE = "cross-encoder/ms-marco-MiniLM-L6-v2"


def write_cross_encoder(folder):
    weights = load_file(hf_hub_download(SOURCE, "model.safetensors"))
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    graph = model.graph
    # The export transposed each matrix and dropped its name, but its node still has the layer's.
    layers = {n.input[1]: n.name.split("/")[1:-1] for n in graph.node if n.op_type == "MatMul"}
    for old in graph.initializer:
        if old.name in layers:
            new = weights[".".join(["bert", *layers[old.name], "weight"])].T
        else:
            new = weights[f"bert.{old.name}"]
        old.CopyFrom(numpy_helper.from_array(new, old.name))
    pooler = ["bert.pooler.dense.weight", "bert.pooler.dense.bias"]
    classifier = ["classifier.weight", "classifier.bias"]
    graph.initializer.extend(constant(name, weights[name]) for name in pooler + classifier)
    graph.initializer.append(constant("first", 0, "int64"))
    graph.node.extend(
        [
            node("Gather", ["last_hidden_state", "first"], ["cls"], axis=1),
            node("Gemm", ["cls", *pooler], ["dense"], transB=1),
            node("Tanh", ["dense"], ["pooled"]),
            node("Gemm", ["pooled", *classifier], ["logits"], transB=1),
        ]
    )
    graph.output[0].CopyFrom(tensor("logits", "FP32", ["batch_size", 1]))
    save(model, folder / "model.onnx")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SOURCE, name), folder / name)
    return folder
