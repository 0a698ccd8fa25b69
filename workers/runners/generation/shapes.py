"""Makes a decoder's shapes follow from those of its inputs, in place of those of its layers.

Masks and rotary angles can then be worked out for a whole context with no layer being run, and a
step does its arithmetic on shapes once instead of in every layer.
"""

import functools
import itertools
import math

import numpy as np
import onnx

from ortserve.workers.forms.rewrites import graphs
from ortserve.workers.forms.rewrites.builder import Builder
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runners.generation.export import SOURCE, TOKENS

# Every size is taken to be a constant times some of these: an input, and its axis.
_FREE = (TOKENS, 0), (TOKENS, 1), (SOURCE, 1)
_SMALL = 64


def varying(graph: onnx.GraphProto) -> set[str]:
    """The tensors that any input reaches, by its values or by its shape."""
    found = {value.name for value in graph.input}
    for node in graph.node:
        if not found.isdisjoint(graphs.reads(node)):
            found.update(filter(None, node.output))
    return found


def size_tensors(graph: onnx.GraphProto) -> list[str]:
    """The shapes that the graph reads, and the fixed parts that it takes of them."""
    free, shapes, parts = varying(graph), set(), []
    for node in graph.node:
        if node.op_type == "Shape":
            shapes.add(node.output[0])
        elif node.op_type in ("Gather", "Slice") and node.input[0] in shapes:
            parts += [node.output[0]] * free.isdisjoint(node.input[1:])
    return [*sorted(shapes), *parts]


def detach(model: onnx.ModelProto, names: list[str], first: Tensors, second: Tensors) -> None:
    """Rewrites these tensors by their values in two runs, whose free sizes are distinct primes."""
    graph, node, was_free = model.graph, Builder("sizes"), varying(model.graph)
    free = [(name, axis) for name, axis in _FREE if name in first]
    choices = [each for n in range(len(free) + 1) for each in itertools.combinations(free, n)]

    @functools.cache
    def size(one: int, other: int) -> str | None:
        for chosen in choices:
            a, b = (math.prod(run[n].shape[axis] for n, axis in chosen) for run in (first, second))
            if one % a == 0 and one // a * b == other:
                factors = [node("Gather", node("Shape", name), [axis]) for name, axis in chosen]
                return functools.reduce(
                    functools.partial(node, "Mul"), factors, node.constant([one // a])
                )
        return None

    made: dict[tuple[object, ...], str] = {}

    def rewritten(name: str, one: Array, other: Array) -> bool:
        sizes = list(map(size, one.ravel().tolist(), other.ravel().tolist()))
        if None in sizes:
            return False
        if (key := (one.shape, *sizes)) not in made:
            made[key] = (
                node.constant(one)
                if np.array_equal(one, other)
                else node("Reshape", node("Concat", *sizes, axis=0), np.array(one.shape, np.int64))
            )
        node("Identity", made[key], into=name)
        return True

    wanted = set(names)
    for old in graph.node:
        name = old.output[0]
        if name not in wanted or not rewritten(name, first[name], second[name]):
            node.nodes.append(old)
    graphs.replace_nodes(graph, node.take())
    _fold(model, was_free - varying(graph))


def _fold(model: onnx.ModelProto, fixed: set[str]) -> None:
    """Sizes that have turned out to be fixed become constants, which a GPU need not be sent."""
    graph, node = model.graph, Builder("fixed")
    names = [
        each.output[0] for each in graph.node if each.output[0] in fixed and not each.output[1:]
    ]
    values = graphs.evaluator(model, names)({}) if names else {}
    for old in graph.node:
        if (value := values.get(old.output[0])) is not None and value.size <= _SMALL:
            node("Identity", value, into=old.output[0])
        else:
            node.nodes.append(old)
    graphs.replace_nodes(graph, node.take())


def first_twins(graph: onnx.GraphProto) -> dict[str, str]:
    """For each tensor that a node makes, the first that is made in the same way from the same."""
    first: dict[str, str] = {}
    seen: dict[tuple[object, ...], str] = {}
    for node in graph.node:
        inputs = [first.get(name, name) for name in node.input]
        settings = [each.SerializeToString() for each in node.attribute]
        for index, name in enumerate(node.output):
            first[name] = seen.setdefault((node.op_type, index, *inputs, *settings), name)
    return first
