"""What can be known of the CUDA calls with no GPU: their arguments, and the words for a lack."""

import inspect
import shlex
import sys
from pathlib import Path

import pytest

from ortserve.workers import faults
from ortserve.workers.faults import DeviceError, classify
from ortserve.workers.runners.gpu import prepare, readiness
from ortserve.workers.runners.gpu.card import Card
from ortserve.workers.runners.gpu.device_api import DeviceApi
from ortserve.workers.runners.gpu.pages import Pages
from tests.host_gpu.api import HostApi

runtime = pytest.importorskip("cuda.bindings.runtime")

from ortserve.workers.runners.gpu.cuda import CudaApi  # noqa: E402

METHODS = [name for name, _ in inspect.getmembers(DeviceApi, callable) if not name.startswith("_")]


def parameters(kind, name):
    return list(inspect.signature(getattr(kind, name)).parameters)


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"launch", "provider_options", "reached"}))
def test_cuda_accepts_the_arguments_of_each_call_and_its_error_is_raised(name, monkeypatch):
    if runtime.cudaDriverGetVersion()[1]:
        pytest.skip("with a driver, these made-up addresses would be used")
    api = CudaApi.__new__(CudaApi)
    api.uploads = api.compute = api.downloads = 1 << 40
    assert len(parameters(CudaApi, name)) == len(parameters(HostApi, name))
    with pytest.raises(RuntimeError, match="cudaErrorInsufficientDriver") as raised:
        getattr(api, name)(*[1 << 40] * (len(parameters(CudaApi, name)) - 1))
    monkeypatch.setattr(faults, "device_works", Card(Pages(api, [])).works)
    assert classify(raised.value)[0] == "device"


def test_every_call_of_the_real_device_is_among_those_cases():
    assert {name for name in vars(CudaApi) if callable(getattr(CudaApi, name))} == {
        *METHODS,
        "__init__",
    }


def test_both_wheels_together_are_named_with_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime-1.32.0.dist-info").mkdir()
    (tmp_path / "onnxruntime-1.32.0.dist-info/METADATA").write_text("Version: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeviceError, match=r"Both .* uninstall.* onnxruntime onnxruntime-gpu && "):
        prepare()


def test_missing_libraries_come_with_the_command_that_adds_them(monkeypatch, tmp_path):
    monkeypatch.setattr(readiness, "_check_driver", lambda: None)
    monkeypatch.setattr(readiness, "LIBRARIES", ("libc.so.6", "libabsent.so.13"))
    checkout = Path(__file__).parents[3]
    monkeypatch.setattr(sys, "prefix", str(checkout / ".venv"))
    monkeypatch.chdir(checkout)
    with pytest.raises(DeviceError, match=r"\(libabsent.so.13\). .*: scripts/setup cuda$"):
        prepare()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    command = shlex.split(readiness.install_command())
    assert sys.executable in command and command[-1].startswith("onnxruntime-gpu[cuda,cudnn]==")


def test_a_session_that_fell_back_to_the_cpu_is_no_proof(monkeypatch):
    if runtime.cudaDriverGetVersion()[1]:
        pytest.skip("this machine has a driver")
    monkeypatch.setattr(readiness, "_check_driver", lambda: None)
    monkeypatch.setattr(readiness, "LIBRARIES", ())
    with pytest.raises(DeviceError, match="CUDA provider did not load"):
        prepare()
