"""The shapes that requests are expected to have, where the graph leaves them free."""

from workers.faults import LoadError
from workers.findings import Findings
from workers.recipe import Recipe
from workers.study.samples import free_axes, make_shapes
from workers.tensors import Shape

_USUAL_SIDE = 224


def expected_shapes(findings: Findings, recipe: Recipe) -> list[dict[str, Shape]]:
    """Requests of one row, likeliest first. Raises LoadError where model.yaml states a bad one."""
    return _declared(findings, recipe) or _image(findings, recipe)


def _declared(findings: Findings, recipe: Recipe) -> list[dict[str, Shape]]:
    specs, stated = {spec.name: spec for spec in findings.inputs}, recipe.declared.shapes
    requests = [make_shapes(findings, 1, None) for _ in next(iter(stated.values()), ())]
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


def _image(findings: Findings, recipe: Recipe) -> list[dict[str, Shape]]:
    """The study's image may be tiny, and its cost says nothing of a real one."""
    if len(findings.example_shapes) != 1:
        return []
    ((name, own),) = findings.example_shapes.items()
    spec = next(spec for spec in findings.inputs if spec.name == name)
    if len(own) != 4 or not {2, 3} <= {*free_axes(spec)}:
        return []
    if recipe.image_shape and recipe.image_shape[0] == own[1]:
        return [{name: (own[0], *recipe.image_shape)}]
    return [{name: (*own[:2], _USUAL_SIDE, _USUAL_SIDE)}] if own[2] < _USUAL_SIDE else []
