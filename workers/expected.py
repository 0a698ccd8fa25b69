"""The shapes that requests are expected to have, where the graph leaves them free."""

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.samples import free_axes, make_shapes
from ortserve.workers.ipc.tensors import Shape
from ortserve.workers.ipc.traits import ModelTraits

_USUAL_SIDE = 224


def expected_shapes(traits: ModelTraits, load_spec: LoadSpec) -> list[dict[str, Shape]]:
    """Requests of one row, likeliest first. Raises LoadError where model.yaml states a bad one."""
    return _declared(traits, load_spec) or _image(traits, load_spec)


def _declared(traits: ModelTraits, load_spec: LoadSpec) -> list[dict[str, Shape]]:
    specs, stated = {spec.name: spec for spec in traits.inputs}, load_spec.declared.shapes
    requests = [make_shapes(traits, 1, None) for _ in next(iter(stated.values()), ())]
    for name, rows in stated.items():
        if name not in specs:
            raise LoadError(f"shapes in model.yaml names {name!r}, and the inputs are {[*specs]}")
        whole = specs[name].shape
        sizes = [size if isinstance(size, int) else -1 for size in whole or ()]
        for request, row in zip(requests, rows, strict=True):
            request[name] = (max([1, *sizes[:1]]), *row)
            agree = all(size in (-1, given) for size, given in zip(sizes[1:], row, strict=False))
            if whole is not None and not (agree and len(row) + 1 == len(sizes)):
                raise LoadError(
                    f"shapes in model.yaml gives {name!r} a row of {list(row)}, and its rows, "
                    f"without the first dimension, are {sizes[1:]}"
                )
    return requests


def _image(traits: ModelTraits, load_spec: LoadSpec) -> list[dict[str, Shape]]:
    """The study's image may be tiny, and its cost says nothing of a real one."""
    if len(traits.example_shapes) != 1:
        return []
    ((name, own),) = traits.example_shapes.items()
    spec = next(spec for spec in traits.inputs if spec.name == name)
    if load_spec.pixels and load_spec.image_shape and {1, 2} <= {*free_axes(spec)}:
        return [{name: (own[0], *load_spec.image_shape[1:], 3)}]
    if len(own) != 4 or not {2, 3} <= {*free_axes(spec)}:
        return []
    if load_spec.image_shape and load_spec.image_shape[0] == own[1]:
        return [{name: (own[0], *load_spec.image_shape)}]
    return [{name: (*own[:2], _USUAL_SIDE, _USUAL_SIDE)}] if own[2] < _USUAL_SIDE else []
