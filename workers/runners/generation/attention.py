"""The nodes of attention over a cache of fixed size, in which each row has its own position.

A cache is both an input and an output. Bound to one address, it is updated where it lies.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto

from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.forms.rewrites.graphs import CONTRIB
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.export import TOKENS, Block, Export
from ortserve.workers.runners.generation.positions import Masking, Table

# For each row: the position of its first token, and the length of its source.
STARTS, SOURCE_LENGTHS = "starts", "source_lengths"


@dataclass
class Attention:
    block: Block
    heads: int
    key_heads: int
    width: int
    # From the products of queries and keys to the block's scores.
    scale: float
    # The query is [rows, heads, tokens, width], with no axes folded together.
    unfolded: bool
    masking: Masking


def cache_names(index: int) -> tuple[str, str]:
    return f"cache.{index}.keys", f"cache.{index}.values"


def updated(cache: str) -> str:
    return f"{cache}.updated"


class CachedAttention:
    """Nodes that several layers share are written when the first needs them."""

    def __init__(
        self,
        export: Export,
        tables: dict[str, Table],
        capacities: tuple[int, int],
        half: bool,
        on_cpu: bool,
    ) -> None:
        """A CPU reads only the filled part of a cache. A CUDA graph needs sizes that are fixed."""
        self.node = Builder("generation")
        self.element = TensorProto.FLOAT16 if half else TensorProto.FLOAT
        self._lowest = np.finfo(np.float16 if half else np.float32).min
        self._export, self._tables, self._on_cpu = export, tables, on_cpu
        self._context, self._source_capacity = capacities
        # The export's tensors that are made here, beyond the blocks' results.
        self.made = set(tables)
        # By the identity of the table or the array that they come from.
        self._shared: dict[int, str] = {}
        self._rotations: dict[tuple[int, int], tuple[str, str]] = {}
        self._windows: dict[int | None, str] = {}

    @cached_property
    def positions(self) -> str:
        """[rows, tokens]."""
        node = self.node
        count = node("Gather", node("Shape", TOKENS), 1)
        return node("Add", node("Reshape", STARTS, [-1, 1]), node("Range", 0, count, 1))

    def look_up(self, name: str) -> None:
        """Makes one of the tables' tensors, for each row's own positions."""
        node, table = self.node, self._tables[name]
        if id(table) not in self._shared:
            order = [0, *range(2, table.values.ndim + 1)]
            order.insert(table.axis, 1)
            found = node("Gather", table.values[: self._context], self.positions)
            self._shared[id(table)] = node("Transpose", found, perm=order)
        node("Identity", self._shared[id(table)], into=name)

    def own(self, attention: Attention, index: int) -> None:
        block, node, caches = attention.block, self.node, cache_names(index)
        if self._on_cpu and attention.masking.bias is None and attention.width % 8 == 0:
            self._grouped_query(attention, caches)
            return
        places = node("Expand", self._query_positions, node("Shape", block.key))
        keys, values = (
            node("ScatterElements", cache, places, self._cast(new), axis=2, into=updated(cache))
            for cache, new in zip(caches, (block.key, block.value), strict=True)
        )
        self._attend(attention, keys, values, self._visible(attention.masking.window))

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
        masking = attention.masking
        if masking.capped:
            scores = node("Tanh", scores)
        if masking.factor != 1:
            scores = node("Mul", scores, np.array(masking.factor, self._lowest.dtype))
        if masking.bias is not None:
            scores = node("Add", scores, self._bias(masking.bias))
        if visible:
            scores = node("Where", visible, scores, np.array(self._lowest))
        shares = node("Softmax", scores, axis=3)
        shares = node("Reshape", shares, node("Concat", [0, heads, -1], read, axis=0))
        mixed = node("Cast", node("MatMul", shares, values), to=TensorProto.FLOAT)
        node("Reshape", mixed, node("Shape", block.query), into=block.result)

    def _grouped_query(self, attention: Attention, caches: tuple[str, str]) -> None:
        block, node, heads, masking = attention.block, self.node, attention.heads, attention.masking
        query, key, *rotation = self._rotation(attention) or (block.query, block.key)
        if not attention.unfolded:
            query = node("Reshape", query, self._rows_by(heads, -1, attention.width))
        joined = [
            self._export.projection(each)
            or node("Reshape", node("Transpose", each, perm=[0, 2, 1, 3]), [0, 0, -1])
            for each in (query, key, block.value)
        ]
        rejoined = self._export.rejoined(block.result) if attention.unfolded else None
        mixed, _, _ = node.several(
            "GroupQueryAttention",
            (*joined, *caches, *self._lengths, *rotation),
            [rejoined or "", *map(updated, caches)],
            num_heads=heads,
            kv_num_heads=attention.key_heads,
            scale=attention.scale * masking.factor,
            softcap=masking.factor if masking.capped else 0.0,
            local_window_size=masking.window or -1,
            do_rotary=int(bool(rotation)),
            domain=CONTRIB,
        )
        if rejoined:
            self.made.add(rejoined)
            return
        apart = node("Transpose", node("Reshape", mixed, [0, 0, heads, -1]), perm=[0, 2, 1, 3])
        if attention.unfolded:
            node("Identity", apart, into=block.result)
        else:
            node("Reshape", apart, node("Shape", block.query), into=block.result)

    def _rotation(self, attention: Attention) -> tuple[str, ...] | None:
        """The query and the key before their rotation, and its tables, if one node can do it."""
        query, key = map(self._export.unrotated, (attention.block.query, attention.block.key))
        if not query or not key or attention.width % 16:
            return None
        cos, sin, key_cos, key_sin = (self._tables.get(name) for name in (*query[1:], *key[1:]))
        if not cos or not sin or cos is not key_cos or sin is not key_sin:
            return None
        if (id(cos), id(sin)) not in self._rotations:
            both = np.stack([cos.values, sin.values])[:, : self._context]
            lower, upper = np.split(both.reshape(2, self._context, -1), 2, axis=2)
            if 2 * lower.shape[2] != attention.width or not np.array_equal(lower, upper):
                return None
            constant = self.node.constant
            self._rotations[id(cos), id(sin)] = constant(lower[0]), constant(lower[1])
        return query[0], key[0], *self._rotations[id(cos), id(sin)]

    def _bias(self, table: Array) -> str:
        if id(table) not in self._shared:
            # A key ahead of its query counts from the table's end, and is masked anyway.
            node = self.node
            distances = node("Sub", node("Reshape", self.positions, [0, 0, 1]), self._key_positions)
            found = node("Gather", table.T.astype(self._lowest.dtype), distances)
            self._shared[id(table)] = node("Transpose", found, perm=[0, 3, 1, 2])
        return self._shared[id(table)]

    def _visible(self, window: int | None) -> str:
        if window not in self._windows:
            node, keys, queries = self.node, self._key_positions, self._query_positions
            visible = node("Less", keys, node("Add", queries, 1))
            if window:
                visible = node("And", visible, node("Greater", keys, node("Sub", queries, window)))
            self._windows[window] = visible
        return self._windows[window]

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
    def _within_source(self) -> str:
        lengths = self.node("Reshape", SOURCE_LENGTHS, [-1, 1, 1, 1])
        return self.node("Less", self._places(self._source_capacity, self._source_read), lengths)

    @cached_property
    def _lengths(self) -> tuple[str, str]:
        """Each row's last position, and the longest row's length."""
        node = self.node
        last = node("Cast", node("Gather", self.positions, -1, axis=1), to=TensorProto.INT32)
        return last, node("Add", node("ReduceMax", last, keepdims=0), np.int32(1))
