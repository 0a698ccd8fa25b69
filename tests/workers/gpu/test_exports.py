"""Ordinary exports in their fastest forms, on the bound path, against plain ONNX Runtime."""

import itertools
import re
import shutil

import numpy as np
import onnxruntime
import pytest

from benchmarks.exports import write_export
from benchmarks.networks import minilm
from ortserve.workers.forms import inputs, trial
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.process.loading import load
from ortserve.workers.runner import BatchItem, Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import warm_up
from ortserve.workers.runners.gpu.bound import RECURRENCES
from ortserve.workers.runners.gpu.capture import Capturer
from tests.host_gpu.api import HostApi
from tests.host_gpu.faults import spoiling, stale_row
from tests.workers.exported import request_for
from tests.workers.gpu.rig import goes_through_run

FUSED = "sst2", "e5", "vit", "roberta", "mpnet"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTSERVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ORTSERVE_REHEARSE_GPU", "1")
    monkeypatch.setattr(warm_up, "SECONDS", 0)
    # The last form that agrees wins, and it has the most rewrites.
    speeds = itertools.count(2.0)
    monkeypatch.setattr(trial, "_speedup", lambda *_: next(speeds))
    monkeypatch.setattr(inputs, "_TIMED_BATCH", dict.fromkeys(("cpu", "cuda"), (1, 16)))
    if request.param == "cuda":
        gpu.prepare()
    yield Device(request.param, 1)
    shutil.rmtree(tmp_path)


def batches_for(path):
    """With a mask: whole rows, rows padded on the right, and rows padded on the left."""
    batches = [[request_for(path, rows, 32, seed) for seed, rows in enumerate((1, 2))]]
    if "attention_mask" in batches[0][0]:
        right, left = request_for(path, 2, 14, 3), request_for(path, 2, 16, 4)
        right["attention_mask"][0, 9:] = left["attention_mask"][1, :5] = 0
        batches = [[request_for(path, 1, 5), request_for(path, 2, 13, 1)], [right], [left]]
    return batches


@pytest.mark.parametrize("name", [*FUSED, "gpt2", "resnet"])
def test_a_bucket_gives_plain_onnx_runtimes_answers(device, tmp_path, name):
    path = write_export(name, tmp_path)
    forms = "all" if name in FUSED else "auto"
    load_spec = LoadSpec(
        name=name, path=str(path), forms=forms, tf32=False, image_shape=(3, 32, 32)
    )
    runner, traits, _ = load(load_spec, None, device)
    assert ("fused" in traits.form) == (name in FUSED), traits.report
    assert runner.shapes.takes_lengths == (name in FUSED and name != "vit")
    plain = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    wanted = [spec.name for spec in traits.outputs]
    for feeds in batches_for(path):
        for _ in range(RECURRENCES):
            runner.start([BatchItem(feed, wanted) for feed in feeds]).finish()
        runner.adapt()
        items = [BatchItem(feed, wanted) for feed in feeds]
        assert not goes_through_run(runner, items)
        for item in items:
            alone = dict(zip(wanted, plain.run(wanted, item.inputs), strict=True))
            assert all(np.isfinite(array).all() and array.any() for array in alone.values())
            assert relative_error(item.outputs, alone) < 1e-3
    runner.close()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_attention_that_is_wrong_by_lengths_gets_the_whole_mask(
    device, tmp_path, monkeypatch, caplog
):
    by_length, bind = [], Capturer._bind

    def note(capturer, session, row, *rest):
        bucket = bind(capturer, session, row, *rest)
        by_length.extend(launch.binding for launch in bucket.launches * row.by_length)
        return bucket

    monkeypatch.setattr(Capturer, "_bind", note)
    monkeypatch.setattr(HostApi, "launch", spoiling(stale_row, lambda _, b, __: b in by_length))
    path = minilm(tmp_path / "model.onnx", layers=1, hidden=24, vocabulary=1000, positions=32)
    runner, traits, _ = load(LoadSpec(name="m", path=str(path), forms="all"), None, device)
    assert traits.form == "fused" and "a CUDA graph each" in traits.report[-1].answer
    assert set(re.findall("m: dropped (.*) for a plainer", caplog.text)) == {"attention by lengths"}
    item = BatchItem(request_for(path, 1, 13), ["last_hidden_state"])
    assert not goes_through_run(runner, [item])
    plain = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (expected,) = plain.run(item.wanted, item.inputs)
    assert relative_error(item.outputs, {"last_hidden_state": expected}) < 1e-3
    runner.close()
