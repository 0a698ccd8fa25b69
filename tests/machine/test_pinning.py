"""Placement as the real processes get it."""

import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from ortserve.app.machine.gpus import usage
from tests import graphs
from tests.machine.fake_nvml.pynvml import UUIDS
from tests.serving import free_port, ortserve, serving

FAKE_NVML = str(Path(__file__).with_name("fake_nvml"))
without_gpu = pytest.mark.skipif(bool(usage()), reason="this machine has a GPU")

# Python runs this first in every process, so a worker is seen even if its GPU then fails it.
WITNESS = """
import os, sys, time
from pathlib import Path
if "ortserve.workers" in sys.orig_argv:
    notes = Path(__file__).parent
    (notes / f"{os.getpid()}.draft").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    (notes / f"{os.getpid()}.draft").rename(notes / f"{os.getpid()}.seen")
    deadline = time.monotonic() + 30
    while len(list(notes.glob("*.seen"))) < int(os.environ["GPUS"]) and time.monotonic() < deadline:
        time.sleep(0.02)
"""


@pytest.fixture
def model(tmp_path):
    return graphs.save(graphs.scale(2), tmp_path / "double.onnx")


def environment(**changes):
    kept = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    return kept | changes


@without_gpu
@pytest.mark.parametrize(
    ("inherited", "entries"), [({}, UUIDS), ({"CUDA_VISIBLE_DEVICES": "3,1"}, ["3", "1"])]
)
def test_each_worker_starts_with_its_own_gpu_and_none_falls_back_to_the_cpu(
    model, tmp_path, inherited, entries
):
    (tmp_path / "sitecustomize.py").write_text(WITNESS)
    path = os.pathsep.join([FAKE_NVML, str(tmp_path)])
    variables = environment(PYTHONPATH=path, GPUS=str(len(entries)), **inherited)
    result = ortserve("serve", model, "--port", free_port(), env=variables)
    assert sorted(note.read_text() for note in tmp_path.glob("*.seen")) == sorted(entries)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert result.stderr.count("CUDA lacks its driver") == 1, result.stderr


@without_gpu
def test_cuda_with_no_gpu_ends_with_one_message(model):
    result = ortserve("serve", model, "--device", "cuda", "--port", free_port(), env=environment())
    assert result.returncode != 0
    (message,) = (result.stdout + result.stderr).strip().splitlines()
    assert "--device cuda needs a GPU" in message and "NVIDIA driver" in message


@pytest.mark.skipif(not shutil.which("taskset"), reason="there is no taskset")
@pytest.mark.parametrize("count", [1, 2])
def test_under_taskset_no_thread_leaves_the_cores_given(model, count):
    given = sorted(os.sched_getaffinity(0))[-count:]
    prefix = "taskset", "--cpu-list", ",".join(map(str, given))
    with serving(model, "--workers", 2, prefix=prefix) as server:
        assert server.infer("double", x=np.ones((1, 4), np.float32))["y"].tolist() == [[2] * 4]
        parent = psutil.Process(server.process.pid)
        cores = {
            process.pid: set().union(*(os.sched_getaffinity(t.id) for t in process.threads()))
            for process in (parent, *parent.children(recursive=True))
        }
        workers = sorted(sorted(cores[worker.pid]) for worker in server.children("workers"))
    assert len(cores) >= 4 and all(own <= set(given) for own in cores.values())
    assert workers == [given[:1], given[-1:]]
