"""The pass itself: applies each node's rule, from the inputs to the outputs."""

import math
import weakref
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from ortserve.workers.study.outline import Body, Constant, Node
from ortserve.workers.study.proof import intervals, sizes, table
from ortserve.workers.study.proof.estimate import WEIGHT
from ortserve.workers.study.proof.step import Entry, Pass, Step
from ortserve.workers.study.proof.values import (
    SMALL,
    Mismatch,
    Unproved,
    Value,
    axes_of,
    holding,
    require,
)

Scope = MutableMapping[str, Entry]
# What a rule raises on a node that is not what its operator should be.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# A model's passes share these, which are a third of its tensors.
_CONSTANTS: MutableMapping[Constant, Value] = weakref.WeakKeyDictionary()


class NodeRefusal(Unproved):
    """A refusal that names its node, and is handed on as it is to the nodes that follow."""


def follow(shared: Pass, inputs: Mapping[str, Entry], *, strict: bool = False) -> Scope:
    """What is known of every tensor. With `strict`, raises Mismatch where a node must fail."""
    scope: Scope = {name: _numbered(entry) for name, entry in inputs.items()}
    # Bounds reach infinity on purpose.
    with np.errstate(all="ignore"):
        _follow_nodes(shared, shared.outline.graph, scope, strict)
    return scope


def _follow_nodes(shared: Pass, body: Body, scope: Scope, strict: bool = False) -> None:
    def within(inner: Body, given: Sequence[Entry]) -> list[Entry]:
        nested: Scope = ChainMap(dict(zip(inner.inputs, map(_numbered, given), strict=True)), scope)
        _follow_nodes(shared, inner, nested)
        return [read(inner, nested, name) for name in inner.outputs]

    def read(owner: Body, known: Scope, name: str) -> Entry:
        if name and name not in known:
            constant = owner.find(name)
            if constant is None:
                return NodeRefusal(f"{name!r} is neither an input nor a dense constant")
            known[name] = _CONSTANTS[constant] = _CONSTANTS.get(constant) or _constant(constant)
            if shared.estimate and constant.array is None and constant.element in intervals.FLOATS:
                known[name] = holding(constant.element, axes_of(constant.shape), WEIGHT)
        return known.get(name)

    for node in body.nodes:
        step = Step(node, [read(body, scope, name) for name in node.inputs], shared, within)
        captured = [scope[name] for name in node.captures if name in scope]
        try:
            results = _apply(step, captured)
        except Unproved as refusal:
            if strict and isinstance(refusal, Mismatch):
                raise Mismatch(f"{node} {refusal}") from None
            results = [_located(node, refusal)] * len(node.outputs)
            if refusal.axes is None and node.operator not in table.NEVER_FAIL:
                shared.failures.append(_located(node, refusal))
        for name, entry in zip(node.outputs, results, strict=False):
            if name:
                scope[name] = (
                    _located(node, entry) if isinstance(entry, Unproved) else _numbered(entry)
                )


def _located(node: Node, refusal: Unproved) -> Unproved:
    return (
        refusal
        if isinstance(refusal, NodeRefusal)
        else NodeRefusal(f"{node} {refusal}", refusal.axes)
    )


def _apply(step: Step, captured: list[Entry]) -> list[Entry]:
    node = step.node
    for entry in step.inputs:
        if isinstance(entry, Unproved) and (entry.axes is None or node.operator != "Shape"):
            raise NodeRefusal(str(entry))
    require(node.operator not in table.RANDOM, "draws random numbers")
    try:
        return _by_rule(step)
    except Mismatch:
        raise
    except Unproved:
        if node.operator == "Dropout" or any(map(_in_batch, [*step.inputs, *captured])):
            raise
    # Whatever the operator is, it reads nothing that a batch changes.
    return [None] * len(node.outputs) if node.bodies else [*step.inferred()]


def _by_rule(step: Step) -> list[Entry]:
    node = step.node
    if node.domain not in table.DOMAINS or node.operator not in table.RULES:
        raise Unproved("is not known to keep rows apart")
    try:
        result = table.RULES[node.operator](step)
    except _MALFORMED as error:
        raise Unproved(f"could not be followed ({error})") from error
    results = [result] if isinstance(result, Value) else result
    for value in results:
        if isinstance(value, Value):
            require(sum(axis.rows for axis in value.axes) < 2, "pairs each row with every other")
    unknown = Unproved("has an output that is not known to keep rows apart")
    return [*results, *[unknown] * (len(node.outputs) - len(results))]


def _in_batch(entry: Entry) -> bool:
    if isinstance(entry, tuple):
        return any(map(_in_batch, entry))
    if isinstance(entry, Value):
        return entry.varies or entry.flaw is not None
    return entry is not None


def _constant(constant: Constant) -> Value:
    array = constant.array
    part = intervals.FINITE if array is None else intervals.of_array(array)
    value = holding(constant.element, axes_of(constant.shape), part)
    exact = constant.element in intervals.INDICES or constant.element == TensorProto.BOOL
    if array is not None and exact and array.size <= SMALL:
        value = replace(value, formula=array.astype(np.int64).astype(object))
    return replace(value, constant=array)


def _numbered(entry: Entry) -> Entry:
    """A few whole numbers that no batch changes may serve as sizes, so each gets a symbol."""
    if not isinstance(entry, Value) or entry.formula is not None:
        return entry
    shape = entry.fixed_shape
    if entry.element not in intervals.INDICES or shape is None or math.prod(shape) > SMALL:
        return entry
    part, formula = entry.whole, np.empty(shape, object)
    for place in np.ndindex(shape):
        kind: sizes.Kind = "size" if part.low >= 0 else "number"
        formula[place] = int(part.low) if part.low == part.high else sizes.fresh(kind)
    return replace(entry, formula=formula)
