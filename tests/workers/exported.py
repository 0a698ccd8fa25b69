"""Requests for the ordinary exports of benchmarks/exports."""

import functools

import numpy as np
import onnx


def request_for(path, rows, size, seed=0):
    """`size` is a text's length or an image's side. The small ViT takes only its own."""
    rng, (names, attends) = np.random.default_rng(seed), _outline(path)
    if names == ["pixel_values"]:
        side = 32 if attends else size
        return {"pixel_values": rng.standard_normal((rows, 3, side, side), np.float32)}
    arrays = {
        "input_ids": rng.integers(5, 1000, (rows, size)),
        "attention_mask": np.ones((rows, size), np.int64),
        "token_type_ids": rng.integers(0, 2, (rows, size)),
        "position_ids": np.tile(np.arange(size), (rows, 1)),
    }
    return {name: arrays[name] for name in names}


@functools.cache
def _outline(path):
    graph = onnx.load(path).graph
    return [value.name for value in graph.input], any(n.op_type == "Softmax" for n in graph.node)
