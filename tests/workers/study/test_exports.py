"""The models that people serve keep their batches, however they were exported."""

import lzma
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from ortserve.workers.ipc.load_spec import LoadSpec, Reduction
from ortserve.workers.ipc.samples import make_inputs
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import Device, run
from ortserve.workers.study import watching
from ortserve.workers.study.inquiry import study
from ortserve.workers.study.outline import GraphIndex
from ortserve.workers.study.signature import read_signature
from tests.graphs import save
from tests.workers.models import studied

EXPORTS = {
    path.name.removesuffix(".onnx.xz"): path for path in Path(__file__).parent.glob("*/*.xz")
}
IMAGES = sorted(name for name in EXPORTS if name.startswith(("resnet", "vit")))
TEXTS = sorted(EXPORTS.keys() - IMAGES)
LONGEST = {"bert": 66, "distilbert": 66, "gpt2": 66, "mpnet": 64, "roberta": 64, "t5": None}


def exported(name):
    return onnx.load_model_from_string(lzma.decompress(EXPORTS[name].read_bytes()))


def assert_batch_equals_alone(path, traits, feeds):
    session, names = ort.InferenceSession(path), [spec.name for spec in traits.outputs]
    for feed, answer in zip(feeds, run(PlainRunner(session, traits), feeds, names), strict=True):
        for name, alone in zip(names, session.run(names, feed), strict=True):
            np.testing.assert_allclose(answer[name], alone, rtol=1e-3, atol=1e-4, strict=True)


def text_requests(traits):
    rng = np.random.default_rng(0)
    feeds = [make_inputs(traits, 2, n, rng, left_padded=n == 9) for n in (1, 4, 9, 30, 6)]
    feeds[1]["attention_mask"][0, 2:] = 0
    return feeds


def test_every_family_has_exports_by_both_exporters():
    kinds = {(name.split("-")[0], name.split("-")[2]) for name in EXPORTS}
    assert kinds == {(f, e) for f in (*LONGEST, "resnet", "vit") for e in ("script", "dynamo")}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_model_is_merged_and_padded(tmp_path, name):
    path, traits = studied(tmp_path, exported(name))
    assert traits.independent_rows and traits.padding, traits.report
    assert traits.max_length == LONGEST[name.split("-")[0]]
    assert min((most for _, most in traits.length_limits), default=None) == traits.max_length
    assert len(traits.output_shapes) == len(traits.outputs)
    assert_batch_equals_alone(path, traits, text_requests(traits))


@pytest.mark.parametrize("name", [name for name in TEXTS if "eager-script-4.48" in name])
def test_a_text_model_is_padded_under_a_mask_of_minus_10000(tmp_path, name):
    """As older releases of transformers wrote it."""
    model, weakened = exported(name), 0
    stated = (a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))
    for tensor in (*model.graph.initializer, *stated):
        array = numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and (array < -1e30).any():
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(array.clip(-10000)), tensor.name))
            weakened += 1
    path, traits = studied(tmp_path, model)
    assert weakened and traits.padding, traits.report
    assert_batch_equals_alone(path, traits, text_requests(traits))


def test_a_mask_that_is_cast_to_flags_costs_no_second_session(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "open_session", lambda *_: pytest.fail("it was opened again"))
    assert studied(tmp_path, exported("bert-sdpa-script-4.57"))[1].padding


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_model_is_merged_though_it_declares_no_size(tmp_path, name):
    path, traits = studied(tmp_path, exported(name))
    assert traits.independent_rows, traits.report
    assert traits.example_shapes["pixel_values"][1] == 3
    assert list(traits.output_shapes.values()) == [(("pixel_values", 0), 2)]
    rng = np.random.default_rng(0)
    assert_batch_equals_alone(path, traits, [make_inputs(traits, n, None, rng) for n in (1, 3)])


@pytest.mark.parametrize("name", ["bert-sdpa-script-4.57", "gpt2-sdpa-dynamo-5.27"])
def test_every_masked_pooling_keeps_the_padding(tmp_path, name):
    model = exported(name)
    pooling = {"source": model.graph.output[0].name, "axes": (1,), "mask": "attention_mask"}
    reductions = tuple(
        Reduction(name=f"pooled_{kind}", kind=kind, normalize=kind != "argmax", **pooling)
        for kind in ("mean", "max", "argmax", "first_token", "last_token")
    )
    path, traits = studied(tmp_path, model, reductions=reductions)
    assert traits.padding, traits.report
    assert_batch_equals_alone(path, traits, text_requests(traits))


@pytest.mark.parametrize("name", [name for name in IMAGES if "4.57" in name and "eager" in name])
def test_a_gpu_plans_few_shapes_of_a_convolutional_model(tmp_path, monkeypatch, name):
    """cuDNN takes up to a second for each."""
    path = str(save(model := exported(name), tmp_path / "model.onnx"))
    session, shapes, exact = ort.InferenceSession(path), set(), PlainRunner._run

    def recording(runner, inputs, wanted):
        shapes.add(inputs["pixel_values"].shape)
        return exact(runner, inputs, wanted)

    monkeypatch.setattr(PlainRunner, "_run", recording)
    signature, load_spec = read_signature(session, model.graph, {}), LoadSpec(name="m", path=path)
    traits = study(
        path, session, GraphIndex(model, tmp_path), signature, load_spec, Device("cuda", 1)
    )
    assert traits.independent_rows
    assert len(shapes) == 2


@pytest.mark.parametrize("name", [name for name in IMAGES if name.startswith("resnet")])
def test_an_image_model_of_any_size_may_take_a_whole_batch(tmp_path, name):
    _, traits = studied(tmp_path, exported(name))
    _, length = traits.measure({"pixel_values": (1, 3, 224, 224)})
    assert traits.max_units // length >= 32
