"""The experiments alone, as they must work where a rule of the proof is wrong."""

import numpy as np
import pytest
from onnx import TensorProto

from ortserve.workers.plain import PlainRunner
from ortserve.workers.study import experiments
from ortserve.workers.study.proof import reducing
from tests.workers.models import studied, x_to_y

MEAN = (
    "(float[n,t] x, float[n,t] mask) => ({} y) <float[2] offsets = {{0, 1e6}}, float big = {{1e6}}>"
    "{{ kept = Mul(x, mask) mean = ReduceMean<axes=[1]>(kept) {} }}"
)
HALF = x_to_y("h = Cast<to=10>(x) t = Tanh(h) y = Cast<to=1>(t)")
SINGLE = x_to_y("y = Tanh(x)")


@pytest.mark.parametrize(
    ("output", "head", "differing"),
    [
        ("float[n,2]", "y = Add(mean, offsets)", "'y' differs"),
        ("bool[n,1]", "y = Greater(mean, big)", "'mean' differs"),
        ("int64[n,1]", "s = Concat<axis=1>(mean, mean) y = ArgMax<axis=1>(s)", "'s' differs"),
    ],
)
def test_neither_a_huge_value_nor_rounding_hides_harm(
    tmp_path, monkeypatch, output, head, differing
):
    monkeypatch.setattr(reducing, "require_fixed", lambda *_: None)
    monkeypatch.setattr(reducing, "_read", lambda value, along: reducing._first(value, along))
    _, traits = studied(tmp_path, MEAN.format(output, head))
    [line] = [line for line in traits.report if "padding" in line.question]
    assert traits.independent_rows and traits.padding is None
    assert differing in line.reason


@pytest.mark.parametrize(("text", "merges"), [(HALF, True), (SINGLE, False)])
def test_rounding_follows_the_graph_and_not_its_outputs(tmp_path, monkeypatch, text, merges):
    """A GPU's half-precision kernels round differently for each size of batch."""
    exact = PlainRunner._run

    def rounding(runner, inputs, wanted):
        scale = np.float32(1 + 2**-7 * (len(inputs["x"]) > 1))
        return {name: array * scale for name, array in exact(runner, inputs, wanted).items()}

    monkeypatch.setattr(PlainRunner, "_run", rounding)
    assert studied(tmp_path, text)[1].independent_rows == merges


def test_even_half_precision_hides_no_other_rows_values():
    alone, other = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    tolerance = experiments.tolerance_for({TensorProto.FLOAT16})
    assert experiments.difference(alone, 0.8 * alone + 0.2 * other, tolerance)
