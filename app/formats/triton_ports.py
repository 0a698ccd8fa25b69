"""A graph's tensors under Triton's conventions: completed from it, and checked against it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Port
from ortserve.app.formats.triton_config import FILENAME, Config, is_complete
from ortserve.app.formats.triton_schema import CONFIG_TYPES
from ortserve.workers.ipc.tensors import Shape
from ortserve.workers.ipc.traits import TensorSpec

# Where none is set. It bounds one request only: batches are sized by measurement.
DEFAULT_MAX_BATCH_SIZE = 1024


def graph_shape(spec: TensorSpec) -> Shape | None:
    if spec.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) and dim >= 0 else -1 for dim in spec.shape)


def max_batch_size(
    config: Config, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> int:
    if config["max_batch_size"] or is_complete(config):
        return int(config["max_batch_size"])
    required = [spec for spec in inputs if not spec.optional]
    if not required or not all(map(_has_free_rows, (*required, *outputs))):
        return 0
    # Dimensions that are written out in full leave no room for a batch.
    ranks = {spec.name: len(spec.shape or ()) for spec in (*inputs, *outputs)}
    for tensor in (*config["input"], *config["output"]):
        written = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
        if written and len(written) == ranks.get(tensor["name"]):
            return 0
    return DEFAULT_MAX_BATCH_SIZE


def ports(config: Config, side: str, specs: Sequence[TensorSpec], batched: bool) -> list[Port]:
    """The inputs or the outputs, as `side` says."""
    if not config[side]:
        # Weights that may be overridden have no batch axis for clients to put first.
        shown = [s for s in specs if not (batched and s.optional and not _has_free_rows(s))]
        return [_completed(spec, side, batched) for spec in shown]
    by_name = {spec.name: spec for spec in specs}
    result = []
    for tensor in config[side]:
        if not (spec := by_name.get(tensor["name"])):
            known = ", ".join(by_name)
            raise _fault(side, tensor["name"], f"is not in the graph, which has {known}")
        result.append(_configured(tensor, spec, side, batched, is_complete(config)))
    listed = {port.name for port in result}
    for spec in specs:
        if side == "input" and not spec.optional and spec.name not in listed:
            raise _fault(side, spec.name, "is not listed, but the graph needs it")
    return result


def declared_ports(config: Config, side: str) -> tuple[Port, ...]:
    """Where there is no graph to check them against."""
    datatypes = {stated: datatype for datatype, stated in CONFIG_TYPES.items()}
    rows = (-1,) if config["max_batch_size"] else ()
    result = []
    for tensor in config[side]:
        if tensor["data_type"] not in datatypes:
            raise _fault(side, tensor["name"], "has no data_type")
        if not tensor["dims"]:
            raise _fault(side, tensor["name"], "has no dims; a single number has dims: [1]")
        shape, inner = (*rows, *tensor["dims"]), (*rows, *_reshaped(tensor, side))
        port = Port(
            name=tensor["name"],
            datatype=datatypes[tensor["data_type"]],
            shape=shape,
            graph_shape=inner if inner != shape else None,
            optional=bool(tensor.get("optional")),
            any_bytes=True,
        )
        result.append(port)
    return tuple(result)


def _fault(side: str, name: str, problem: str) -> UserError:
    return UserError(f"{FILENAME}: the {side} {name!r} {problem}")


def _has_free_rows(spec: TensorSpec) -> bool:
    return (graph_shape(spec) or ())[:1] == (-1,)


def _check_rows(spec: TensorSpec, side: str, batched: bool) -> None:
    if batched and spec.shape is not None and not _has_free_rows(spec):
        problem = (
            f"has the shape {list(graph_shape(spec) or ())} in the graph, with no free first "
            "dimension, so max_batch_size must be 0"
        )
        raise _fault(side, spec.name, problem)


def _completed(spec: TensorSpec, side: str, batched: bool) -> Port:
    _check_rows(spec, side, batched)
    shape = graph_shape(spec)
    # Triton has no empty dims: a scalar is [1], and a number for each row is [batch, 1].
    widened = shape is not None and len(shape) == int(batched)
    return Port(
        name=spec.name,
        datatype=spec.datatype,
        shape=(*shape, 1) if shape is not None and widened else shape,
        graph_shape=shape if widened else None,
        optional=spec.optional and side == "input",
        classes=spec.classes,
    )


def _configured(
    tensor: dict[str, Any], spec: TensorSpec, side: str, batched: bool, complete: bool
) -> Port:
    actual_type = CONFIG_TYPES.get(spec.datatype, spec.datatype)
    unstated = tensor["data_type"] == "TYPE_INVALID"
    if tensor["data_type"] != actual_type and (complete or not unstated):
        stated = "no data_type" if unstated else f"the data_type {tensor['data_type']}"
        raise _fault(side, spec.name, f"has {stated}, but is {actual_type} in the graph")
    if tensor.get("optional") and not spec.optional:
        raise _fault(side, spec.name, "is marked optional, but the graph needs it")
    if not tensor["dims"]:
        if complete:
            raise _fault(side, spec.name, "has no dims; a single number has dims: [1]")
        return _completed(spec, side, batched)
    _check_rows(spec, side, batched)
    rows = (-1,) if batched else ()
    shape = (*rows, *tensor["dims"])
    inner = (*rows, *_reshaped(tensor, side))
    actual = graph_shape(spec)
    if actual == () and inner == (1,):
        inner = ()
    if actual is not None and not _agree(inner, actual):
        implied = ", with the batch dimension that max_batch_size implies" if batched else ""
        problem = f"has the shape {list(inner)}{implied}, but {list(actual)} in the graph"
        raise _fault(side, spec.name, problem)
    return Port(
        name=spec.name,
        datatype=spec.datatype,
        shape=shape,
        graph_shape=inner if inner != shape else None,
        optional=bool(tensor.get("optional")),
        classes=spec.classes,
    )


def _reshaped(tensor: dict[str, Any], side: str) -> list[int]:
    dims: list[int] = tensor["dims"]
    target: list[int] = tensor["reshape"]["shape"] if "reshape" in tensor else dims
    if min(dims + target) < -1:
        raise _fault(side, tensor["name"], "has a dimension below -1")
    if _runs(dims) != _runs(target):
        raise _fault(side, tensor["name"], f"cannot be reshaped from {dims} to {target}")
    return target


def _runs(dims: list[int]) -> list[int]:
    """The product of the sizes before, between and after the free dimensions."""
    cuts = [-1, *(axis for axis, dim in enumerate(dims) if dim == -1), len(dims)]
    return [math.prod(dims[start + 1 : end]) for start, end in itertools.pairwise(cuts)]


def _agree(stated: Shape, actual: Shape) -> bool:
    if len(stated) != len(actual):
        return False
    return all(a == b or -1 in (a, b) for a, b in zip(stated, actual, strict=True))
