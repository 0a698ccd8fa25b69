import numpy as np
import pytest

from ortserve.workers.faults import LoadError
from ortserve.workers.ipc.load_spec import Reduction
from tests.workers.models import floats, loaded, parse

X = floats(3, 5, 6)
# Whole, right-padded, and left-padded with a gap.
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 1]])
KEPT = [row[keep == 1] for row, keep in zip(X, MASK, strict=True)]
FILLED = np.where(MASK[..., None], X, -np.inf)
MEANS = np.array([row.mean(0) for row in KEPT])
UNIT_MEANS = MEANS / np.linalg.norm(MEANS, axis=1, keepdims=True)
BY_MASK = {"axes": (1,), "mask": "mask"}

CASES = {
    "max": ({"kind": "max", "axes": (1, -1)}, X.max((1, 2))),
    "masked_max": ({"kind": "max", **BY_MASK}, FILLED.max(1)),
    "argmax": ({"kind": "argmax"}, X.argmax(-1)),
    "masked_argmax": ({"kind": "argmax", **BY_MASK}, FILLED.argmax(1)),
    "mean": ({"kind": "mean"}, X.mean(-1)),
    "masked_mean": ({"kind": "mean", **BY_MASK}, MEANS),
    "whole_mean": ({"kind": "mean", "axes": (1, 2), "mask": "mask"}, [k.mean() for k in KEPT]),
    "unit_mean": ({"kind": "mean", "normalize": True, **BY_MASK}, UNIT_MEANS),
    "top": ({"kind": "top_k", "k": 2}, -np.sort(-X)[..., :2]),
    "first": ({"kind": "first_token"}, X[:, 0]),
    "last": ({"kind": "last_token"}, X[:, -1]),
    "masked_first": ({"kind": "first_token", "mask": "mask"}, [row[0] for row in KEPT]),
    "masked_last": ({"kind": "last_token", "mask": "mask"}, [row[-1] for row in KEPT]),
}


def source(kind="float", opset=17):
    signature = f"({kind}[n,t,6] x, int64[n,t] mask) => ({kind}[n,t,6] y)"
    return parse(f"{signature} {{ y = Identity(x) }}", opset)


def reduction(name="r", **settings):
    return Reduction(name=name, **{"source": "y", **settings})


@pytest.mark.parametrize("opset", [7, 10, 11, 13, 18, 23])
def test_reductions_equal_numpy_in_any_opset(tmp_path, opset):
    reductions = tuple(reduction(name, **settings) for name, (settings, _) in CASES.items())
    model = loaded(tmp_path, source(opset=opset), reductions=reductions)
    [answer] = model.run({"x": X, "mask": MASK})
    assert answer.keys() == {*CASES, "top_indices"}
    for name, (_, expected) in CASES.items():
        np.testing.assert_allclose(answer[name], expected, atol=1e-6, err_msg=name)
    np.testing.assert_array_equal(answer["top_indices"], np.argsort(-X)[..., :2])
    assert model.traits.independent_rows, model.finding("rows independent").reason


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("int32", np.int32)])
def test_other_types_reduce_as_numpy_does(tmp_path, kind, dtype):
    x = (abs(X) * 15000).astype(dtype)
    reductions = (reduction("max", kind="max"), reduction("mean", kind="mean", **BY_MASK))
    model = loaded(tmp_path, source(kind), reductions=reductions)
    [answer] = model.run({"x": x, "mask": np.ones_like(MASK)})
    np.testing.assert_array_equal(answer["max"], x.max(-1), strict=True)
    np.testing.assert_allclose(answer["mean"], x.mean(1), rtol=1e-3, strict=True)


@pytest.mark.parametrize(("mask", "pads"), [("mask", True), (None, False)])
def test_only_a_masked_reduction_over_length_allows_padding(tmp_path, mask, pads):
    model = loaded(tmp_path, source(), reductions=(reduction(kind="last_token", mask=mask),))
    assert (model.traits.padding is not None) == pads


def test_the_source_stays_only_on_request(tmp_path):
    model = loaded(tmp_path, source(), reductions=(reduction(kind="max", keep_source=True),))
    assert [spec.name for spec in model.traits.outputs] == ["y", "r"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kind": "max", "source": "z"}, "the outputs are 'y', not 'z'"),
        ({"kind": "max", "axes": (3,)}, "has 3 axes"),
        ({"kind": "argmax", "axes": (1, 2)}, "takes one axis"),
        ({"kind": "top_k", "k": 7}, "holds 6 values"),
        ({"kind": "mean", "mask": "x"}, "its mask 'x'"),
        ({"kind": "argmax", "normalize": True}, "no vectors"),
        ({"kind": "max", "name": "x"}, "already has a tensor named 'x'"),
    ],
)
def test_a_reduction_that_cannot_apply_says_why(tmp_path, settings, words):
    with pytest.raises(LoadError, match=words):
        loaded(tmp_path, source(), reductions=(reduction(**settings),))
