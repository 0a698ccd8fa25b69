"""Whole servers on a real card, one test for each path that the other tests do not reach."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from benchmarks.exports import write_export, write_whisper
from benchmarks.fleet import write_fleet
from benchmarks.networks import resnet50
from ortserve.app.machine import gpus
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import tensorrt
from tests.serving import ortserve, serving, wait_until
from tests.speech import recording
from tests.traps import metric
from tests.workers.exported import request_for

pytestmark = pytest.mark.gpu
CUDA = "--device", "cuda"


def on_the_cpu(path, feed):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))


def assert_nothing_dropped(server):
    assert not any(m["dropped_paths"] for m in server.http.get("/status").json()["models"]), (
        server.log()
    )
    assert not metric(server, "ortserve_worker_restarts_total"), server.log()


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_whisper_passes_its_own_checks_and_hears_several_recordings(tmp_path, precision):
    with serving(write_whisper(tmp_path), *CUDA, "--precision", precision) as server:

        def hear(_):
            form = {
                "files": {"file": recording("cards-1")},
                "data": {"language": "en"},
            }
            return server.http.post("/v1/audio/transcriptions", **form).status_code

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(hear, range(4))) == [200] * 4
        assert metric(server, "ortserve_generated_tokens_total") > 4
        assert_nothing_dropped(server)


def test_the_fused_bias_is_built_while_answers_stay_right(tmp_path):
    path = resnet50(tmp_path / "m/model.onnx", side=32, width=8)
    feed = request_for(path, 1, 32)
    expected = on_the_cpu(path, feed)
    with serving(path.parent, *CUDA) as server:

        def is_settled():
            for _ in range(50):
                assert relative_error(server.infer("m", **feed), expected) < 1e-2
            return "fused bias" in server.log() or "with their bias" in server.log()

        wait_until(is_settled, 120)
        assert is_settled()
        assert_nothing_dropped(server)


def test_evicted_models_come_back_with_their_own_answers(tmp_path):
    write_fleet(tmp_path, 4, megabytes=16)
    feed = {"x": np.ones((2, 256), np.float32)}
    with serving(tmp_path, *CUDA, "--model-memory", "50MiB") as server:
        for number in [0, 1, 2, 3] * 3:
            expected = on_the_cpu(tmp_path / f"m{number}/model.onnx", feed)
            assert relative_error(server.infer(f"m{number}", **feed), expected) < 1e-2
        assert metric(server, "ortserve_model_evictions_total")
        assert_nothing_dropped(server)


def test_every_gpu_gets_a_worker_and_reports_its_memory(tmp_path):
    path = write_export("dinov2", tmp_path)
    feed = request_for(path, 1, 56)
    expected = on_the_cpu(path, feed)
    with serving(path.parent, *CUDA, env={"ORTSERVE_WORKERS": ""}) as server:
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda _: server.infer("dinov2", **feed), range(64)))
        assert all(relative_error(answer, expected) < 1e-2 for answer in answers)
        assert metric(server, "ortserve_workers_ready") == len(gpus.usage())
        assert "ortserve_gpu_memory_used_bytes{" in server.http.get("/metrics").text
        assert_nothing_dropped(server)


def test_predict_writes_the_cpus_answers(tmp_path):
    path = write_export("vit", tmp_path)
    feed, rows, output = request_for(path, 300, 32), tmp_path / "in.npy", tmp_path / "out.npy"
    np.save(rows, feed["pixel_values"])
    result = ortserve("predict", path, "--input", rows, "--output", output, *CUDA)
    assert result.returncode == 0 and "dropped" not in result.stderr, result.stderr
    assert relative_error({"logits": np.load(output)}, on_the_cpu(path, feed)) < 1e-2


def test_tensorrt_agrees_with_the_cpu(tmp_path):
    gpu.prepare()
    if not tensorrt.version():
        pytest.skip("TensorRT is not installed")
    path = resnet50(tmp_path / "m/model.onnx", side=32, width=16)
    shown = ortserve("inspect", path, *CUDA, env=os.environ | {"COLUMNS": "1000"}).stdout
    assert re.search(r"tensorrt: [\d.]+x the plain speed", shown) and "dropped" not in shown, shown
