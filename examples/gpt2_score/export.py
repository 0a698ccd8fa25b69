"""Writes DistilGPT2 with its loss inside the graph, to FOLDER (by default, beside this file).

The graph is built around the published weights, so PyTorch is not needed: pip install safetensors
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

SOURCE = "distilbert/distilgpt2"


class Graph:
    def __init__(self) -> None:
        self.config = json.loads(Path(hf_hub_download(SOURCE, "config.json")).read_bytes())
        stored = load_file(hf_hub_download(SOURCE, "model.safetensors"))
        self.weights = {name.removeprefix("transformer."): w for name, w in stored.items()}
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a tensor's name, or else a constant."""
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, value: Any) -> str:
        name = f"constant_{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def normalise(self, x: str, layer: str) -> str:
        return self.add("LayerNormalization", x, f"{layer}.weight", f"{layer}.bias")

    def project(self, x: str, layer: str) -> str:
        return self.add("Add", self.add("MatMul", x, f"{layer}.weight"), f"{layer}.bias")

    def attend(self, x: str, layer: str, hidden: str) -> str:
        heads, width = self.config["n_head"], self.config["n_embd"]
        joined = self.project(x, f"{layer}.c_attn")
        parts = self.add("Reshape", joined, [0, 0, 3, heads, width // heads])
        query, key, value = (
            self.add("Transpose", self.add("Gather", parts, index, axis=2), perm=order)
            for index, order in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        )
        scores = self.add("Mul", self.add("MatMul", query, key), np.float32((heads / width) ** 0.5))
        x = self.add("MatMul", self.add("Softmax", self.add("Add", scores, hidden)), value)
        x = self.add("Reshape", self.add("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width])
        return self.project(x, f"{layer}.c_proj")


def logits_of(g: Graph, ids: str) -> str:
    positions = g.add("Range", 0, g.add("Gather", g.add("Shape", ids), 1), 1)
    # No token sees a later one, so padding at the end of a row changes nothing.
    later = g.add("Greater", positions, g.add("Unsqueeze", positions, [1]))
    hidden = g.add("Where", later, np.float32(-np.inf), np.float32(0))
    x = g.add("Add", g.add("Gather", "wte.weight", ids), g.add("Gather", "wpe.weight", positions))
    for index in range(g.config["n_layer"]):
        block = f"h.{index}"
        x = g.add("Add", x, g.attend(g.normalise(x, f"{block}.ln_1"), f"{block}.attn", hidden))
        y = g.project(g.normalise(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        x = g.add("Add", x, g.project(g.add("Gelu", y, approximate="tanh"), f"{block}.mlp.c_proj"))
    return g.add("MatMul", g.normalise(x, "ln_f"), g.add("Transpose", "wte.weight"))


def gpt2() -> onnx.ModelProto:
    g = Graph()
    # The logits are 200 kB a token. Reduced here, 4 bytes a text leave the device.
    likelihoods = g.add("LogSoftmax", logits_of(g, "input_ids"))
    following = g.add("Slice", "input_ids", [1], [sys.maxsize], [1])
    chosen = g.add("GatherElements", likelihoods, g.add("Unsqueeze", following, [2]), axis=2)
    mask = g.add("Slice", "attention_mask", [1], [sys.maxsize], [1])
    counted = g.add("Cast", mask, to=TensorProto.FLOAT)
    total = g.add("ReduceSum", g.add("Mul", g.add("Squeeze", chosen, [2]), counted), [1])
    mean = g.add("Div", total, g.add("Max", g.add("ReduceSum", counted, [1]), np.float32(1)))
    g.nodes.append(helper.make_node("Neg", [g.add("Squeeze", mean, [1])], ["loss"]))
    used = {name for node in g.nodes for name in node.input}
    graph = helper.make_graph(
        g.nodes,
        "gpt2",
        [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"])
            for name in ("input_ids", "attention_mask")
        ],
        [helper.make_tensor_value_info("loss", TensorProto.FLOAT, ["batch"])],
        [numpy_helper.from_array(w, name) for name, w in g.weights.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def export(folder: Path) -> None:
    onnx.save(gpt2(), folder / "gpt2.onnx")
    shutil.copyfile(hf_hub_download(SOURCE, "tokenizer.json"), folder / "tokenizer.json")


if __name__ == "__main__":
    export(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
