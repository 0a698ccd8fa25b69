import os

import pytest

from tests.machine.fake_nvml.pynvml import UUIDS
from tests.machine.test_pinning import FAKE_NVML, environment, without_gpu
from tests.serving import ortserve


def doctor(**variables):
    result = ortserve("doctor", env=environment(**variables))
    assert "Traceback" not in result.stderr
    return result.returncode, {line[8:22].strip(): line for line in result.stdout.splitlines()}


def test_a_machine_with_no_gpu_is_healthy_and_is_told_why_it_uses_the_cpu():
    status, lines = doctor(CUDA_VISIBLE_DEVICES="")
    assert status == 0
    assert "CUDA_VISIBLE_DEVICES='' hides every GPU" in lines["GPU"]
    assert f"allowed of {os.cpu_count()}" in lines["Cores"]
    assert "cpu, cores" in lines["Worker 0"] and "onnxruntime" in lines["ONNX Runtime"]
    assert "with a language model: workers" in lines["Generation"]


@without_gpu
def test_a_gpu_that_cuda_cannot_use_is_a_problem():
    pytest.importorskip("cuda.bindings")
    status, lines = doctor(PYTHONPATH=FAKE_NVML, CUDA_VISIBLE_DEVICES="2")
    assert status == 1
    assert "580.65.06, for CUDA up to 13.0" in lines["Driver"]
    assert lines["cuda:0"].startswith("problem")
    assert f"80 GiB, {UUIDS[2]}: CUDA lacks its driver" in lines["cuda:0"]
    assert lines["TensorRT"].endswith(" 'tensorrt-cu13-libs>=10.14,<11'")


def test_a_broken_driver_is_a_problem():
    status, lines = doctor(PYTHONPATH=FAKE_NVML, FAKE_NVML="mismatch")
    assert status == 1 and "version mismatch" in lines["GPU"]


def test_a_conflict_of_versions_is_a_problem(tmp_path):
    packages = {
        "tokenizers-0.9.0": "",
        "neighbour-1.0": "Requires-Dist: numpy<2\nRequires-Dist: absent",
    }
    for package, needs in packages.items():
        (folder := tmp_path / f"{package}.dist-info").mkdir()
        (folder / "METADATA").write_text(
            "Name: {}\nVersion: {}\n".format(*package.split("-")) + needs
        )
    result = ortserve("doctor", env=environment(PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES=""))
    first, second = (line for line in result.stdout.splitlines() if line.startswith("problem"))
    assert result.returncode == 1 and "neighbour needs numpy<2, and 2." in first
    assert "ortserve needs tokenizers" in second and "0.9.0 is installed: pip install" in second
