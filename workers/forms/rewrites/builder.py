"""Writes new nodes as nested calls."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._count = 0
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, /, *inputs: Any, into: str = "", **attributes: Any) -> str:
        """The name of the node's output. An input that is no name becomes a constant."""
        return self.several(operator, inputs, [into], **attributes)[0]

    def several(
        self, operator: str, inputs: tuple[Any, ...], outputs: list[str], **attributes: Any
    ) -> list[str]:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self._count += 1
        name = f"{self._prefix}:{self._count}"
        outputs = [output or f"{name}:{index}" for index, output in enumerate(outputs)]
        self.nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
        return outputs

    def constant(self, value: Any) -> str:
        """Python's floats become float32."""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return self("Constant", value=numpy_helper.from_array(array))

    def take(self) -> list[onnx.NodeProto]:
        """The nodes since the last call."""
        nodes, self.nodes = self.nodes, []
        return nodes
