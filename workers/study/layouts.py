"""The ways in which a model's inputs might be batched, likeliest first.

The names of dimensions only set the order. The proof decides.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from ortserve.workers.ipc.samples import free_axes, is_mask, is_width
from ortserve.workers.ipc.traits import Dimension, ModelTraits, Padding, SizeRule, TensorSpec

_MOST_CHOICES = 10
T = TypeVar("T")


def _distinct(choices: Iterable[T]) -> list[T]:
    kept: list[T] = []
    for choice in choices:
        if choice not in kept and len(kept) < _MOST_CHOICES:
            kept.append(choice)
    return kept


def batched(traits: ModelTraits) -> list[TensorSpec]:
    return [spec for spec in traits.inputs if spec.name not in traits.shared_inputs]


def shared_inputs(traits: ModelTraits) -> list[tuple[str, ...]]:
    """Not every free first dimension counts rows: x[batch, n] may come with weights[n]."""
    firsts = {spec.name: (spec.shape or (None,))[0] for spec in batched(traits)}
    widths = {name for name, first in firsts.items() if is_width(first, traits)}
    leading = next((first for name, first in firsts.items() if name not in widths), None)
    choices = [
        widths,
        set(),
        {name for name, first in firsts.items() if first != leading},
        *({name} for name in reversed(firsts)),
        *(firsts.keys() - {name} for name in firsts),
    ]
    return _distinct(
        (*traits.shared_inputs, *(name for name in firsts if name in choice))
        for choice in choices
        if len(choice) < len(firsts)
    )


def size_rules(traits: ModelTraits) -> list[tuple[SizeRule, ...]]:
    """No rule at all; then sizes that are equal; then a mask as long as the ids and a cache."""
    specs = {spec.name: spec for spec in traits.inputs if not spec.optional}
    free = [
        (name, axis)
        for name, spec in specs.items()
        for axis in free_axes(spec)
        if axis or name in traits.shared_inputs
    ]

    def tied(key: Callable[[TensorSpec, int], Hashable], among: list[Dimension]) -> list[SizeRule]:
        firsts: dict[Hashable, Dimension] = {}
        pairs = ((d, firsts.setdefault(key(specs[d[0]], d[1]), d)) for d in among)
        return [(dimension, (first,)) for dimension, first in pairs if dimension != first]

    def by_place(spec: TensorSpec, axis: int) -> Hashable:
        return len(spec.shape or ()), axis

    by_name = tied(lambda spec, axis: (spec.shape or ())[axis] or (spec.name, axis), free)
    choices = [[], by_name, tied(by_place, free), tied(lambda _, axis: axis, free)]
    masks = [dimension for dimension in free if is_mask(specs[dimension[0]])]
    others = [dimension for dimension in free if dimension not in masks]
    equal = tied(by_place, others)
    terms = tuple(dimension for dimension in others if dimension not in dict(equal))
    if len(masks) == 1 and len(terms) == 2:
        choices.append([*equal, (masks[0], terms)])
    return _distinct(map(tuple, choices))


def paddings(traits: ModelTraits, *, maskless: bool) -> list[Padding]:
    """For each mask, the axes that might be lengthened with it."""
    specs = batched(traits)
    free = {spec.name: [axis for axis in free_axes(spec) if axis > 0] for spec in specs}
    masks = [s for s in specs if is_mask(s) and free[s.name] == [1] and len(s.shape or ()) == 2]
    leaders = masks or [spec for spec in specs if maskless and free[spec.name]][:1]

    def choices(leader: TensorSpec) -> Iterator[dict[str, int]]:
        symbol = (leader.shape or ())[free[leader.name][0]]
        named = {
            s.name: a for s in specs for a in free[s.name][::-1] if (s.shape or ())[a] == symbol
        }
        if len(named) > 1:
            yield named
        # Some exporters give each input's length a symbol of its own, or none.
        for end in (0, -1):
            yield {name: axes[end] for name, axes in free.items() if axes}
        others = [name for name, axes in free.items() if axes and name != leader.name]
        for count in range(len(others) - 1, 0, -1):
            for names in itertools.islice(itertools.combinations(others, count), _MOST_CHOICES):
                yield {name: free[name][0] for name in (*names, leader.name)}

    return [
        Padding(leader.name, axes, {}, masked=bool(masks))
        for leader in leaders
        for axes in _distinct(itertools.islice(choices(leader), 2 * _MOST_CHOICES))
    ]
