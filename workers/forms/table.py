"""The forms that each device and precision offer, and how near each must stay to the source."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from ortserve.workers.ipc.load_spec import LoadSpec, Precision
from ortserve.workers.runner import Device

# A smaller gain is as likely to be noise.
LEAST_SPEEDUP = 1.05

# The relative error of a model's outputs. For int8 it is that of the worst row: 0.14 is a cosine
# of 0.99, and the rest is a margin for the texts that the trial has not seen.
_TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 5e-2, "int8": 0.11}
# For int8 logits: the mean divergence in nats. A decoder's log perplexity grows by about as much.
MOST_DIVERGENCE = 0.02


class _Grade(NamedTuple):
    # A product stays finer if rounding moves its result by more.
    layer_error: float
    # The share of the convolutions, from the first on, that stay in floats.
    float_front: float


# int8 is tried at each in turn.
_GRADES = {"": _Grade(0.06, 0), "finer": _Grade(0.03, 0.2), "finest": _Grade(0.015, 0.45)}


class Form(Struct, frozen=True):
    # Of first-token, fused, channels-last and tensorrt.
    rewrites: tuple[str, ...] = ()
    precision: Precision = "fp32"
    grade: str = ""

    @classmethod
    def named(cls, name: str) -> "Form":
        """The inverse of `name`."""
        steps = name.split("+")
        precision: Precision = "int8" if "int8" in steps else "fp16" if "fp16" in steps else "fp32"
        grade = steps[-1] if steps[-1] in _GRADES else ""
        rewrites = tuple(step for step in steps if step not in ("plain", precision, grade))
        return cls(rewrites, precision, grade)

    @property
    def name(self) -> str:
        steps = (*self.rewrites, self.precision, self.grade)
        return "+".join(step for step in steps if step not in ("", "fp32")) or "plain"

    @property
    def layer_error(self) -> float:
        return _GRADES[self.grade].layer_error

    @property
    def float_front(self) -> float:
        return _GRADES[self.grade].float_front


PLAIN = Form()


def offered(rewrites: Collection[str], load_spec: LoadSpec, device: Device) -> list[Form]:
    """The forms to try beside the plain one, given the rewrites that suit the model."""
    steps = [name for name in rewrites if name != "tensorrt"]
    choices = [some for n in range(len(steps) + 1) for some in itertools.combinations(steps, n)]
    if load_spec.precision == "int8":
        # No rewrite has made int8 slower, and each grade takes seconds to try.
        grades = _GRADES if device.kind == "cpu" else ()
        return [Form(choices[-1], "int8", grade) for grade in grades]
    choices += [("tensorrt",)] * ("tensorrt" in rewrites)
    precisions: list[Precision] = ["fp32", "fp16"] if load_spec.precision == "fp16" else ["fp32"]
    return [Form(some, precision) for precision in precisions for some in choices][1:]


def tolerance(form: Form, load_spec: LoadSpec, device: Device) -> float:
    rounds = form.precision == "fp32" and device.kind == "cuda" and load_spec.tf32
    return _TOLERANCES["tf32" if rounds else form.precision]
