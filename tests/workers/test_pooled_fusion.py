"""Pooling in the graph costs an encoder none of its fusions."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.exports import write_export
from ortserve.workers.forms import rewrites
from ortserve.workers.ipc.load_spec import LoadSpec, Reduction
from ortserve.workers.process.loading import _study
from ortserve.workers.runner import Device
from tests.workers.exported import request_for


def fused_with(path, *reductions):
    load_spec = LoadSpec(name="m", path=str(path), reductions=reductions)
    served, traits, *_ = _study(load_spec, Device("cpu", 1))
    return served, rewrites.fused(served, traits)


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("kind", ["mean", "max"])
def test_a_normalised_pooling_keeps_every_skip_layer_norm(tmp_path, capfd, kind):
    path = write_export("mpnet", tmp_path)
    pooling = Reduction(
        name="e",
        source="last_hidden_state",
        kind=kind,
        axes=(1,),
        mask="attention_mask",
        normalize=True,
    )
    source, fused = fused_with(path, pooling)
    halved, feed = rewrites.halved(fused), request_for(path, 2, 9)
    assert capfd.readouterr().out == ""
    expected = onnxruntime.InferenceSession(source).run(["e"], feed)
    for file, tolerance in ((fused, 1e-5), (halved, 5e-3)):
        assert operators(file)["SkipLayerNormalization"] >= 4 and operators(file)["ReduceL2"] == 1
        actual = onnxruntime.InferenceSession(file).run(["e"], feed)
        np.testing.assert_allclose(actual, expected, atol=tolerance)
