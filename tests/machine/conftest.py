import pytest

from ortserve.app.machine import gpus
from tests.machine.fake_nvml import pynvml


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "pynvml", pynvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus.survey.cache_clear()
    yield pynvml
    gpus.survey.cache_clear()
