"""The inputs on which the forms of a graph are judged and timed: as real as can be had."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from ortserve.workers.expected import expected_shapes
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.runner import Device
from ortserve.workers.study.probe import example_of, read_sample, take_rows
from ortserve.workers.study.samples import is_mask, make_inputs, make_shapes, make_values

_TIMED_BATCH = {"cpu": (4, 32), "cuda": (32, 128)}
# Three sessions are open at once, so the timed batch takes this part of what a batch may.
_SHARE_OF_MEMORY = 4
# The CPU that gives the right answers is far slower than a GPU.
_JUDGED_ROWS = 4


@dataclass(frozen=True)
class TrialInputs:
    about: str
    judged: list[Tensors]
    timed: Tensors


def trial_inputs(traits: ModelTraits, load_spec: LoadSpec, device: Device) -> TrialInputs:
    if load_spec.declared.sample:
        sample = read_sample(load_spec.declared.sample, traits)
        return TrialInputs("the sample", [sample], sample)
    if traits.value_dependent:
        # On any values but those that the study ran, it might never finish.
        if not traits.example_shapes:
            raise ValueError("random inputs cannot run the model; name a `sample` in model.yaml")
        example = example_of(traits)
        return TrialInputs("the study's example", [example], example)
    return _random(traits, load_spec, device)


def _random(traits: ModelTraits, load_spec: LoadSpec, device: Device) -> TrialInputs:
    """With a mask, also small batches whose masks end, and start, with zeros."""
    rng, specs = np.random.default_rng(0x0F0E), {spec.name: spec for spec in traits.inputs}
    rows, length = _TIMED_BATCH[device.kind]
    length = min(length, traits.max_length or length, traits.max_units)
    usual = make_shapes(traits, 1, length if traits.padding else None)
    row = next(iter(expected_shapes(traits, load_spec)), usual)
    rows = max(1, min(rows, traits.max_units // _SHARE_OF_MEMORY // traits.measure(row)[1]))
    shapes = make_shapes(replace(traits, example_shapes=row), rows, None)
    timed = {name: make_values(specs[name], shape, traits, rng) for name, shape in shapes.items()}
    first = list(range(min(rows, _JUDGED_ROWS)))
    judged = [take_rows(traits, timed, first) if traits.independent_rows else timed]
    if masks := [spec.name for spec in traits.inputs if is_mask(spec) and spec.name in timed]:
        small = min(length, 11) if traits.padding else None
        left, right = (make_inputs(traits, 3, small, rng, left_padded=True) for _ in range(2))
        judged += [right | {name: np.flip(right[name]).copy() for name in masks}, left]
    return TrialInputs("random inputs", judged, timed)
