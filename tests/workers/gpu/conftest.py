import pytest

from ortserve.workers.runners.gpu import buffers, warm_up
from tests.host_gpu.api import HostApi
from tests.workers.gpu.rig import LOCKED_ARENAS, Rig


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, tmp_path, monkeypatch):
    # Every bucket, however busy the machine is.
    monkeypatch.setattr(warm_up, "SECONDS", 1e3)
    monkeypatch.setattr(warm_up, "_SLOW_SECONDS", 1e3)
    if request.param == "cuda":
        from ortserve.workers.runners.gpu import prepare
        from ortserve.workers.runners.gpu.cuda import CudaApi

        prepare()
        rig = Rig("cuda", CudaApi(), tmp_path / "m.onnx")
        LOCKED_ARENAS.append(rig.arena)
    else:
        rig = Rig("cpu", HostApi(), tmp_path / "m.onnx")
    yield rig
    for runner in rig.runners:
        runner.close()


@pytest.fixture(params=[0, 400, 1 << 16], ids=["direct", "mixed", "staged"])
def small_bytes(request, monkeypatch):
    monkeypatch.setattr(buffers, "SMALL_BYTES", request.param)
