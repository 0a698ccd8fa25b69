import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from benchmarks.networks import minilm, resnet50
from ortserve.workers.forms import trial
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.forms.rewrites import attention_check
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.samples import make_inputs
from ortserve.workers.ipc.traits import ModelTraits, Padding, TensorSpec
from ortserve.workers.process import trials
from ortserve.workers.runner import Device
from ortserve.workers.runners.gpu import forms, tensorrt
from tests import graphs

CPU, GPU = Device("cpu", 1), Device("cuda", 1)
NAMES = "input_ids", "attention_mask", "token_type_ids"
ENCODER = ModelTraits(
    inputs=tuple(TensorSpec(name, "INT64", ("batch", "length")) for name in NAMES),
    outputs=(TensorSpec("last_hidden_state", "FP32", ("batch", "length", 48)),),
    independent_rows=True,
    padding=Padding("attention_mask", dict.fromkeys(NAMES, 1), {"last_hidden_state": (1,)}),
    index_ranges={"input_ids": (-100, 99), "token_type_ids": (0, 1)},
    max_length=512,
)
IMAGES = ModelTraits(
    inputs=(TensorSpec("pixel_values", "FP32", ("batch", 3, 32, 32)),),
    outputs=(TensorSpec("logits", "FP32", ("batch", 1000)),),
    independent_rows=True,
    output_shapes={"logits": (("pixel_values", 0), 1000)},
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def encoder(tmp_path):
    return str(minilm(tmp_path / "encoder.onnx", layers=1, hidden=48, vocabulary=100))


def choose(path, traits=ENCODER, **settings):
    return trials.choose(path, LoadSpec(name="m", path=path, **settings), traits, CPU)


def measure_as(monkeypatch, speedup):
    monkeypatch.setattr(trial, "_speedup", lambda *_: speedup)


def test_a_cpu_pays_nothing_unless_a_form_is_asked_for(encoder, cache):
    assert choose(encoder) is ENCODER
    assert not cache.exists()


@pytest.mark.parametrize(("speedup", "form"), [(1.5, "fused"), (1.01, "plain")])
def test_a_form_that_agrees_is_kept_only_if_it_is_faster(encoder, monkeypatch, speedup, form):
    measure_as(monkeypatch, speedup)
    chosen = choose(encoder, forms="all")
    assert chosen.form == chosen.report[-1].answer == form
    assert chosen.index_ranges["input_ids"] == (0 if form == "fused" else -100, 99)
    assert chosen.index_ranges.get("attention_mask") == ((0, 1) if form == "fused" else None)
    assert f"fused: {speedup:.2f}x" in chosen.report[-1].reason


@pytest.mark.parametrize(
    ("form", "least", "most"), [("fused", 0, 1e-5), ("fused+fp16", 1e-5, 1e-2)]
)
def test_a_fused_form_gives_the_plain_answers_for_left_padded_rows(encoder, form, least, most):
    inputs = make_inputs(ENCODER, 3, 20, np.random.default_rng(0), left_padded=True)
    load_spec = LoadSpec(name="m", path=encoder)
    plain, fused = (
        forms.open_form(encoder, load_spec, replace(ENCODER, form=name), CPU)
        for name in ("plain", form)
    )
    assert "Attention" in {node.op_type for node in onnx.load(fused._model_path).graph.node}
    actual, expected = ({"y": session.run(None, inputs)[0]} for session in (fused, plain))
    assert least <= relative_error(actual, expected) < most


def test_a_fusion_that_assumes_right_padding_is_caught(encoder, monkeypatch):
    from onnxruntime.transformers.fusion_options import AttentionMaskFormat, FusionOptions

    def reduce_masks_to_lengths(options, *_):
        options.enable_attention = True
        options.attention_mask_format = AttentionMaskFormat.MaskIndexEnd

    monkeypatch.setattr(attention_check, "confirmed", lambda *_: [])
    monkeypatch.setattr(FusionOptions, "use_raw_attention_mask", reduce_masks_to_lengths)
    measure_as(monkeypatch, 2.0)
    chosen = choose(encoder, forms="all")
    assert chosen.form == "plain" and "its answers differ" in chosen.report[-1].reason


def test_a_second_start_repeats_neither_the_rewrite_nor_the_trial(encoder, monkeypatch, cache):
    first = choose(encoder, forms="all", precision="fp16")
    assert first.report[-1].reason.count("the plain speed") == 3
    files = set(cache.rglob("*"))
    monkeypatch.setattr(trials, "open_session", None)
    assert choose(encoder, forms="all", precision="fp16") == first
    assert set(cache.rglob("*")) == files


def test_fp16_is_used_when_asked_for_and_its_error_is_told(tmp_path, monkeypatch):
    measure_as(monkeypatch, 2.0)
    chosen = choose(str(resnet50(tmp_path / "m.onnx", side=32, width=4)), IMAGES, precision="fp16")
    line = chosen.report[-1]
    assert chosen.form == "fp16" and line.warning
    assert 1e-5 < float(line.reason.rpartition("relative error ")[2]) < 1e-2


def test_fp16_that_overflows_is_refused(tmp_path, monkeypatch):
    measure_as(monkeypatch, 2.0)
    path = str(graphs.save(graphs.scale(1e6), tmp_path / "m.onnx"))
    inputs, outputs = ((TensorSpec(name, "FP32", ("batch", 4)),) for name in "xy")
    chosen = choose(path, ModelTraits(inputs=inputs, outputs=outputs), precision="fp16")
    assert chosen.form == "plain" and "its answers differ" in chosen.report[-1].reason


def test_a_full_disk_costs_the_form_for_this_start_only(encoder, monkeypatch):
    def refuse(*_, **__):
        raise OSError("No space left on device")

    measure_as(monkeypatch, 2.0)
    with monkeypatch.context() as full:
        full.setattr(onnx, "save", refuse)
        chosen = choose(encoder, forms="all")
    assert chosen.form == "plain" and "No space left" in chosen.report[-1].reason
    assert choose(encoder, forms="all").form == "fused"


def test_a_gpu_tries_the_forms_that_suit_the_model(tmp_path, encoder, monkeypatch):
    def tried(path, traits, **settings):
        load_spec = LoadSpec(name="m", path=path, **settings)
        return [form.name for form in forms.candidates(path, load_spec, traits, GPU)]

    monkeypatch.setattr(tensorrt, "version", lambda: 100000)
    images = str(resnet50(tmp_path / "m.onnx", side=32, width=8))
    assert tried(images, IMAGES) == ["channels-last", "tensorrt"]
    assert tried(images, IMAGES, forms="none", precision="fp16") == ["fp16"]
    assert tried(images, IMAGES, tf32=False) == ["channels-last"]
    assert tried(encoder, ENCODER) == []
    assert tried(encoder, ENCODER, forms="all", precision="fp16") == ["fused", "fp16", "fused+fp16"]
    assert tensorrt.profile(IMAGES) == {
        "trt_profile_min_shapes": "pixel_values:1x3x32x32",
        "trt_profile_opt_shapes": "pixel_values:32x3x32x32",
        "trt_profile_max_shapes": "pixel_values:256x3x32x32",
    }
    keras = replace(IMAGES, inputs=(replace(IMAGES.inputs[0], name="input:0"),))
    assert tensorrt.suits(keras) and tensorrt.profile(keras) == {}


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, 1.0], [np.nan, 1.0], 0),
        ([np.nan, 1.0], [2.0, 1.0], np.inf),
        ([2.0, 1.0], [np.inf, 1.0], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([1000, 7], [1001, 7], 0.5),
    ],
)
def test_no_difference_hides_in_the_error(actual, expected, error):
    assert relative_error({"y": np.array(actual)}, {"y": np.array(expected)}) == error
