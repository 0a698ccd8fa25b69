"""Puts only the products with weights in fp16.

A decoder's norms and rotations lose too much in it, or overflow.
"""

import onnx
from onnx import TensorProto

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.forms.rewrites.builder import Builder


def halve_products(graph: onnx.GraphProto) -> None:
    sources, node = graphs.value_sources(graph), Builder("half")
    for old in graph.node:
        is_product = old.op_type in ("MatMul", "Gemm")
        if is_product and sources.get(old.input[0]) and not sources.get(old.input[1]):
            inputs = [node("Cast", name, to=TensorProto.FLOAT16) for name in old.input]
            product = node(old.op_type, *inputs, **graphs.attributes(old))
            node("Cast", product, to=TensorProto.FLOAT, into=old.output[0])
        else:
            node.nodes.append(old)
    graphs.replace_nodes(graph, node.take())
