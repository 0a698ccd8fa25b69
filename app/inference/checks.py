"""Validation at the door, so that a bad request never reaches a batch."""

from collections.abc import Iterable

from ortserve.app.errors import Invalid
from ortserve.workers.ipc.tensors import DATATYPES, DTYPES, Array, Tensors
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"


def check_outputs(traits: ModelTraits, wanted: Iterable[str]) -> None:
    known = [spec.name for spec in traits.outputs]
    for name in wanted:
        if name not in known:
            raise Invalid(f"unknown output '{name[:100]}': expected one of {_listed(known)}")


def check_inputs(traits: ModelTraits, inputs: Tensors) -> None:
    """Everything that follows from names, datatypes and shapes."""
    specs = {spec.name: spec for spec in traits.inputs}
    for name in inputs:
        if name not in specs:
            raise Invalid(f"unknown input '{name[:100]}': expected {_listed(specs)}")
    for name, spec in specs.items():
        if name in inputs:
            _check_tensor(spec, inputs[name])
        elif not spec.optional:
            raise Invalid(f"input '{name}' is missing: got {_listed(inputs)}")
    # CUDA raises nothing for a position past the model's table.
    for dimensions, most in traits.length_limits:
        sizes = [(inputs[name].shape[axis], name) for name, axis in dimensions if name in inputs]
        length, name = min(sizes, key=lambda pair: pair[0], default=(0, ""))
        if length > most:
            raise Invalid(f"input '{name}': expected a length of at most {most}, got {length}")


def _check_tensor(spec: TensorSpec, array: Array) -> None:
    if array.dtype != DTYPES[spec.datatype]:
        came = DATATYPES.get(array.dtype, array.dtype)
        raise Invalid(f"input '{spec.name}': expected datatype {spec.datatype}, got {came}")
    if spec.shape is None:
        return
    expected = [dim if isinstance(dim, int) else -1 for dim in spec.shape]
    if len(expected) != array.ndim or any(
        dim not in (-1, size) for dim, size in zip(expected, array.shape, strict=True)
    ):
        raise Invalid(f"input '{spec.name}': expected shape {expected}, got {list(array.shape)}")


def sizes_agree(inputs: Tensors, axes: dict[str, int]) -> bool:
    """Whether the given axes are equally long, and not empty.

    A difference is no mistake, even where the model gives the axes one name: exporters reuse names,
    and ONNX Runtime broadcasts. Such a request runs alone, and the model decides.
    """
    sizes = {inputs[name].shape[axis : axis + 1] for name, axis in axes.items() if name in inputs}
    return len(sizes) == 1 and sizes.isdisjoint([(), (0,)])


def check_indices(traits: ModelTraits, inputs: Tensors) -> None:
    """CUDA raises nothing for an index outside its table, so it must be caught here."""
    for name, (lowest, highest) in traits.index_ranges.items():
        array = inputs.get(name)
        if array is not None and array.size:
            for value in (array.min(), array.max()):
                if not lowest <= value.item() <= highest:
                    raise Invalid(
                        f"input '{name}': expected values from {lowest} to {highest}, got {value}"
                    )
