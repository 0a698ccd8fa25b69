import inspect
import subprocess
import sys

import pynvml as real_nvml
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ortserve.app.errors import UserError
from ortserve.app.machine import gpus
from ortserve.app.machine.cores import Cores
from ortserve.app.machine.placement import plan
from tests.machine.fake_nvml import pynvml as fake_nvml
from tests.machine.fake_nvml.pynvml import SLICES, UUIDS

pytestmark = pytest.mark.usefixtures("four_gpus")


def cores(count, quota=None):
    return Cores(tuple(range(count)), quota)


def seen(device="auto", workers=None):
    seats = plan(device, workers, None, cores(32)).workers
    return [(seat.device, seat.environment["CUDA_VISIBLE_DEVICES"]) for seat in seats]


def numbered(*entries):
    return [(f"cuda:{index}", entry) for index, entry in enumerate(entries)]


def test_with_nothing_inherited_each_worker_gets_its_gpus_uuid():
    assert seen() == numbered(*UUIDS)


@pytest.mark.parametrize(
    ("inherited", "entries"),
    [
        ("3,1", ["3", "1"]),
        (" 3, 1 ", ["3", "1"]),
        (f"{UUIDS[2]},{UUIDS[0]}", [UUIDS[2], UUIDS[0]]),
        ("GPU-aaaa", ["GPU-aaaa"]),
        ("2,7,1", ["2"]),
        ("0,-1,1", ["0"]),
        ("1,", ["1"]),
    ],
)
def test_worker_i_gets_entry_i_of_an_inherited_list(monkeypatch, inherited, entries):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert seen() == numbered(*entries)


@pytest.mark.parametrize("inherited", ["", "-1", "9", "GPU-", "none"])
def test_a_list_that_names_no_gpu_means_the_cpu_unless_cuda_was_asked_for(monkeypatch, inherited):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert set(seen()) == {("cpu", "")}
    with pytest.raises(UserError, match=f"CUDA_VISIBLE_DEVICES='{inherited}'"):
        seen("cuda")


def test_named_devices_count_among_the_visible_and_share_the_workers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,0")
    assert seen("cuda:2,0", 3) == [("cuda:2", "0"), ("cuda:0", "3"), ("cuda:2", "0")]
    assert seen("CUDA:2, cuda:0") == seen("cuda:2,0")
    with pytest.raises(UserError, match=r"no GPU cuda:3.*cuda:0, cuda:1, cuda:2"):
        seen("cuda:3")


@pytest.mark.parametrize(
    ("variant", "entries"), [("mig", [*SLICES, *UUIDS[1:]]), ("forbidden", UUIDS[1:])]
)
def test_workers_get_the_devices_that_cuda_would_see(monkeypatch, variant, entries):
    monkeypatch.setenv("FAKE_NVML", variant)
    assert seen() == numbered(*entries)


def test_a_broken_driver_never_turns_into_serving_on_the_cpu(monkeypatch):
    monkeypatch.setenv("FAKE_NVML", "mismatch")
    with pytest.raises(UserError, match="version mismatch"):
        seen("auto")
    assert set(seen("cpu")) == {("cpu", "")}
    assert gpus.usage() == []


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:0,,1", "cpu:0", "", "cuda:٣"])
def test_a_misspelt_device_is_refused_with_the_choices(device):
    with pytest.raises(UserError, match="auto, cpu, cuda or a list"):
        seen(device)


def test_no_workers_is_refused():
    with pytest.raises(UserError, match="--workers must be at least 1"):
        seen("cpu", 0)


def test_gpu_workers_sit_on_their_gpus_numa_node_and_the_front_gets_the_rest():
    placement = plan("cuda", None, None, cores(32))
    assert [seat.cores for seat in placement.workers] == [(0, 1), (2, 3), (16, 17), (18, 19)]
    assert placement.front_cores == (*range(4, 16), *range(20, 32))


def test_replicas_under_a_quota_do_not_all_pin_the_same_cores():
    seats = [plan("cuda:0", None, None, cores(32, quota=8)).workers[0] for _ in range(50)]
    assert len({seat.cores for seat in seats}) > 1
    assert all(set(seat.cores) <= set(range(16)) for seat in seats)
    shares = [seat.cores for seat in plan("cpu", None, None, cores(32, quota=2)).workers]
    assert shares == [tuple(range(16)), tuple(range(16, 32))]


@pytest.mark.parametrize(
    ("count", "workers", "threads", "ingresses"),
    [(1, 1, 1, 1), (2, 2, 1, 1), (4, 4, 1, 2), (6, 3, 2, 3), (16, 4, 4, 8), (96, 8, 12, 8)],
)
def test_cpu_defaults_keep_the_copies_of_a_model_few(count, workers, threads, ingresses):
    placement = plan("cpu", None, None, cores(count))
    assert [seat.threads for seat in placement.workers] == [threads] * workers
    assert placement.ingresses == ingresses


@settings(
    derandomize=True,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    allowed=st.sets(st.integers(0, 40), min_size=1),
    quota=st.none() | st.floats(0.1, 50),
    device=st.sampled_from(["cpu", "cuda", "cuda:3"]),
    workers=st.none() | st.integers(1, 12),
)
def test_threads_never_outnumber_cores_and_stay_within_them(allowed, quota, device, workers):
    given_cores = Cores(tuple(sorted(allowed)), quota)
    placement = plan(device, workers, None, given_cores)
    seats = placement.workers
    assert sum(seat.threads for seat in seats) <= max(given_cores.count, len(seats))
    assert all(1 <= seat.threads <= len(seat.cores) for seat in seats)
    pinned = [core for seat in seats for core in seat.cores]
    assert placement.front_cores and {*pinned, *placement.front_cores} <= allowed
    if len(seats) <= len(allowed):
        assert len(pinned) == len(set(pinned))
    if device != "cpu" and len(seats) < len(allowed):
        assert not set(pinned) & set(placement.front_cores)


def test_usage_follows_the_visible_order_and_leaves_out_what_is_not_reported(monkeypatch):
    monkeypatch.setenv("FAKE_NVML", "mig")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{SLICES[1]}")
    assert gpus.usage() == [
        gpus.GpuUsage(0, UUIDS[3], 0.4, 1 << 30, 80 << 30, 250.0),
        gpus.GpuUsage(1, SLICES[1], None, 1 << 30, 80 << 30, None),
    ]


def test_the_fake_has_nothing_that_nvml_lacks():
    for name, fake in vars(fake_nvml).items():
        if name.startswith("NVML_"):
            assert getattr(real_nvml, name) == fake
        elif name.startswith("nvml"):
            inspect.signature(getattr(real_nvml, name)).bind(*inspect.signature(fake).parameters)


def test_planning_loads_neither_onnx_runtime_nor_cuda():
    code = (
        "import sys, ortserve.workers.runners.gpu;"
        "from ortserve.app.machine.placement import plan; plan('auto', None, None);"
        "print({'onnxruntime', 'cuda'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_log_says_why_a_machine_with_gpus_serves_on_its_cpu(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert seen(workers=1) == [("cpu", "")]
    assert "CUDA_VISIBLE_DEVICES='7' names none of this machine's 4 GPUs" in caplog.text


@pytest.mark.parametrize(("count", "ingresses"), [(2, 1), (8, 5), (16, 13), (64, 16)])
def test_ingresses_take_the_cores_that_a_gpus_worker_and_the_scheduler_leave(count, ingresses):
    assert plan("cuda:0", None, None, cores(count)).ingresses == ingresses


@pytest.mark.parametrize(("count", "workers", "threads"), [(2, 1, 2), (12, 1, 12), (32, 4, 8)])
def test_a_language_models_threads_share_few_workers(count, workers, threads):
    seats = plan("cpu", None, None, cores(count), generates=True).workers
    assert [seat.threads for seat in seats] == [threads] * workers
    assert len(plan("cpu", 2, None, cores(count), generates=True).workers) == 2
