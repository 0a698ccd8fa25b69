"""Writes ResNet-50 and its labels to FOLDER (by default, beside this file).

The graph is built around the published weights, so PyTorch is not needed: pip install safetensors
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

SOURCE = "microsoft/resnet-50"
# ImageNet's channel statistics, on the scale of bytes.
MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32) * 255


class Graph:
    def __init__(self) -> None:
        self.weights = load_file(hf_hub_download(SOURCE, "model.safetensors"))
        self.weights |= {"mean": MEAN, "deviation": DEVIATION}
        self.nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def convolve(self, x: str, layer: str, stride: int = 1) -> str:
        kernel = f"{layer}.convolution.weight"
        margin = self.weights[kernel].shape[-1] // 2
        x = self.add("Conv", x, kernel, strides=[stride] * 2, pads=[margin] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return self.add("BatchNormalization", x, *(f"{layer}.normalization.{p}" for p in parts))

    def bottleneck(self, x: str, block: str, stride: int) -> str:
        y = self.add("Relu", self.convolve(x, f"{block}.layer.0"))
        y = self.add("Relu", self.convolve(y, f"{block}.layer.1", stride))
        y = self.convolve(y, f"{block}.layer.2")
        if f"{block}.shortcut.convolution.weight" in self.weights:
            x = self.convolve(x, f"{block}.shortcut", stride)
        return self.add("Relu", self.add("Add", x, y))


def resnet(depths: list[int]) -> onnx.ModelProto:
    g = Graph()
    # Pixels arrive as bytes, a quarter of the size of floats, and are scaled on the device.
    x = g.add("Cast", "pixels", to=TensorProto.FLOAT)
    x = g.add("Transpose", g.add("Div", g.add("Sub", x, "mean"), "deviation"), perm=[0, 3, 1, 2])
    x = g.add("Relu", g.convolve(x, "resnet.embedder.embedder", 2))
    x = g.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            stride = 2 if stage > 0 and layer == 0 else 1
            x = g.bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{layer}", stride)
    x = g.add("Flatten", g.add("GlobalAveragePool", x))
    x = g.add("Gemm", x, "classifier.1.weight", "classifier.1.bias", transB=1)
    g.nodes.append(helper.make_node("Softmax", [x], ["scores"]))
    used = {name for node in g.nodes for name in node.input}
    graph = helper.make_graph(
        g.nodes,
        "resnet",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", 224, 224, 3])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(w, name) for name, w in g.weights.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def export(folder: Path) -> None:
    config = json.loads(Path(hf_hub_download(SOURCE, "config.json")).read_bytes())
    onnx.save(resnet(config["depths"]), folder / "resnet.onnx")
    labels = [config["id2label"][str(index)] for index in range(1000)]
    (folder / "labels.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")


if __name__ == "__main__":
    export(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
