"""The nodes of attention over a cache of fixed size, in which each row has its own position.

A cache is both an input and an output. Bound to one address, it is updated where it lies.
"""

from functools import cached_property

import numpy as np
from onnx import TensorProto

from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.forms.rewrites.graphs import CONTRIB
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.export import TOKENS
from ortserve.workers.runners.generation.probe import Attention

# For each row: the position of its first token, and the length of its source.
STARTS, SOURCE_LENGTHS = "starts", "source_lengths"


def cache_names(index: int) -> tuple[str, str]:
    return f"cache.{index}.keys", f"cache.{index}.values"


def updated(cache: str) -> str:
    return f"{cache}.updated"


class CachedAttention:
    """Nodes that several layers share are written when the first needs them."""

    def __init__(self, context: int, source_capacity: int, half: bool, on_cpu: bool) -> None:
        """A CPU reads only the filled part of a cache. A CUDA graph needs sizes that are fixed."""
        self.node = Builder("generation")
        self.element = TensorProto.FLOAT16 if half else TensorProto.FLOAT
        self._lowest = np.finfo(np.float16 if half else np.float32).min
        self._context, self._source_capacity, self._on_cpu = context, source_capacity, on_cpu
        self._biases: dict[int, str] = {}

    @cached_property
    def positions(self) -> str:
        """[rows, tokens]."""
        node = self.node
        count = node("Gather", node("Shape", TOKENS), 1)
        return node("Add", node("Reshape", STARTS, [-1, 1]), node("Range", 0, count, 1))

    def own(self, attention: Attention, index: int) -> None:
        block, node, caches = attention.block, self.node, cache_names(index)
        if self._on_cpu and attention.bias is None and attention.width % 8 == 0:
            self._grouped_query(attention, caches)
            return
        places = node("Expand", self._query_positions, node("Shape", block.key))
        keys, values = (
            node("ScatterElements", cache, places, self._cast(new), axis=2, into=updated(cache))
            for cache, new in zip(caches, (block.key, block.value), strict=True)
        )
        self._attend(attention, keys, values, self._written)

    def cross(self, attention: Attention, index: int, masked: bool) -> None:
        visible = self._within_source if masked else None
        self._attend(attention, *cache_names(index), visible)

    def _attend(self, attention: Attention, keys: str, values: str, visible: str | None) -> None:
        block, node, heads = attention.block, self.node, attention.key_heads
        read = self.node.constant(
            np.array([self._source_capacity if block.cross else self._context])
        )
        if visible and self._on_cpu:
            read = self._source_read if block.cross else self._own_read
            keys, values = (node("Slice", cache, [0], read, [2]) for cache in (keys, values))
        # Heads that share their keys lie side by side, so that no key is repeated.
        query = node("Reshape", self._cast(block.query), self._rows_by(heads, -1, attention.width))
        scores = node("FusedMatMul", query, keys, transB=1, alpha=attention.scale, domain=CONTRIB)
        scores = node("Reshape", scores, node("Concat", [0, attention.heads, -1], read, axis=0))
        if attention.bias is not None:
            scores = node("Add", scores, self._bias(attention.bias))
        if visible:
            scores = node("Where", visible, scores, np.array(self._lowest))
        shares = node("Softmax", scores, axis=3)
        shares = node("Reshape", shares, node("Concat", [0, heads, -1], read, axis=0))
        mixed = node("Cast", node("MatMul", shares, values), to=TensorProto.FLOAT)
        node("Reshape", mixed, node("Shape", block.query), into=block.result)

    def _grouped_query(self, attention: Attention, caches: tuple[str, str]) -> None:
        block, node, heads = attention.block, self.node, attention.heads
        query = node("Reshape", block.query, self._rows_by(heads, -1, attention.width))
        joined = [
            node("Reshape", node("Transpose", each, perm=[0, 2, 1, 3]), [0, 0, -1])
            for each in (query, block.key, block.value)
        ]
        mixed, _, _ = node.several(
            "GroupQueryAttention",
            (*joined, *caches, *self._lengths),
            ["", *map(updated, caches)],
            num_heads=heads,
            kv_num_heads=attention.key_heads,
            scale=attention.scale,
            domain=CONTRIB,
        )
        apart = node("Transpose", node("Reshape", mixed, [0, 0, heads, -1]), perm=[0, 2, 1, 3])
        node("Reshape", apart, node("Shape", block.query), into=block.result)

    def _bias(self, table: Array) -> str:
        if id(table) not in self._biases:
            # A key ahead of its query counts from the table's end, and is masked anyway.
            node = self.node
            distances = node("Sub", node("Reshape", self.positions, [0, 0, 1]), self._key_positions)
            found = node("Gather", table.T.astype(self._lowest.dtype), distances)
            self._biases[id(table)] = node("Transpose", found, perm=[0, 3, 1, 2])
        return self._biases[id(table)]

    def _cast(self, name: str) -> str:
        return self.node("Cast", name, to=self.element)

    def _rows_by(self, *sizes: int) -> str:
        return self.node("Concat", self.node("Shape", STARTS), sizes, axis=0)

    @cached_property
    def _key_positions(self) -> str:
        return self._places(self._context, self._own_read)

    @cached_property
    def _own_read(self) -> str:
        node = self.node
        return node("Add", node("ReduceMax", self.positions, keepdims=0), [1])

    @cached_property
    def _source_read(self) -> str:
        return self.node("Max", self.node("ReduceMax", SOURCE_LENGTHS), [1])

    def _places(self, capacity: int, read: str) -> str:
        places = self.node.constant(np.arange(capacity))
        return self.node("Slice", places, [0], read) if self._on_cpu else places

    @cached_property
    def _query_positions(self) -> str:
        return self.node("Reshape", self.positions, [0, 1, -1, 1])

    @cached_property
    def _written(self) -> str:
        return self.node("Less", self._key_positions, self.node("Add", self._query_positions, 1))

    @cached_property
    def _within_source(self) -> str:
        lengths = self.node("Reshape", SOURCE_LENGTHS, [-1, 1, 1, 1])
        return self.node("Less", self._places(self._source_capacity, self._source_read), lengths)

    @cached_property
    def _lengths(self) -> tuple[str, str]:
        """Each row's last position, and the longest row's length."""
        node = self.node
        last = node("Cast", node("Gather", self.positions, -1, axis=1), to=TensorProto.INT32)
        return last, node("Add", node("ReduceMax", last, keepdims=0), np.int32(1))
