from dataclasses import replace

import pytest

from ortserve.app.metrics.bottleneck import RecentErrors, Signs, diagnose

LIGHT = Signs(100, 0.2, 0, 0.3, 0, 0.1, 0.05, queueing=False)
CROWD_GONE = {"crowded": True, "shedding": False}
FAILING = RecentErrors("m", 500, 9, "it broke")
FULL_ON_A_GPU = {"worker_busy": 0.88, "queueing": True, "ingress_cpu": 0.85, "on_gpus": True}


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "too few clients"),
        ({"requests_per_second": 0, "worker_busy": 0, "load": 0}, "idle"),
        ({"requests_per_second": 0, "worker_busy": 0, "load": 0, "waiting": 3}, "backlog"),
        ({"requests_per_second": 0, "worker_busy": 0, "load": 0, "pending": True}, "backlog"),
        ({"load": 0, "worker_busy": 1, "queueing": True, "waiting": 9}, "backlog"),
        ({"load": 0, "worker_busy": 0.9, "queueing": True}, "burst over"),
        ({"load": 0, "worker_busy": 0.4, "shed_share": 0.6}, "burst over"),
        ({"error_share": 0.01, "chief_errors": FAILING}, "too few clients"),
        ({"error_share": 0.3, "chief_errors": FAILING, "load": 2, "worker_busy": 1}, "errors"),
        # A batching worker is busy from light load on.
        ({"worker_busy": 0.95}, "too few clients"),
        ({"worker_busy": 0.95, "queueing": True}, "device"),
        ({"load": 2, "worker_busy": 1, "shed_share": 0.5}, "device"),
        ({"load": 0.9, "worker_busy": 1, "padding_share": 0.5}, "padding"),
        ({"ingress_cpu": 0.95}, "ingress CPU"),
        ({"scheduler_cpu": 0.95, "ingress_cpu": 0.6}, "scheduler CPU"),
        ({"shed_share": 0.9}, "deadline"),
        ({"shed_share": 0.9, "load": 70}, "deadline"),
        # No headline speaks of room beside a load above 1.
        ({"shed_share": 0.05, "load": 3}, "deadline"),
        ({"load": 3}, "backlog"),
        # An overload begins, ebbs and has ended.
        ({"shed_share": 0.5, "load": 3, "waiting": 9}, "backlog"),
        ({"shed_share": 0.5, "load": 1.5, "peak_busy": 1}, "backlog"),
        ({"shed_share": 0.5, "load": 0.6, "peak_busy": 1, "shedding": False}, "burst over"),
        # Its first and last second, of which the load and the workers' share show nothing.
        ({"shed_share": 0.5, "load": 0.1, "worker_busy": 0.04, "crowded": True}, "backlog"),
        ({"shed_share": 0.5, "load": 0, "worker_busy": 0.07} | CROWD_GONE, "burst over"),
        (FULL_ON_A_GPU | {"gpu_busy": 0.85}, "device"),
        (FULL_ON_A_GPU | {"gpu_busy": 0.34}, "worker CPU"),
        (FULL_ON_A_GPU | {"gpu_busy": 0.34, "padding_share": 0.5}, "worker CPU"),
        (FULL_ON_A_GPU, "workers"),
    ],
)
def test_the_bottleneck_is_named(changes, name):
    assert diagnose(replace(LIGHT, **changes)).name == name


@pytest.mark.parametrize("gpu_busy", [None, 0, 0.25, 0.6])
def test_more_gpus_are_not_advised_unless_the_gpu_is_known_to_be_busy(gpu_busy):
    assert "Add GPUs" not in diagnose(replace(LIGHT, **FULL_ON_A_GPU, gpu_busy=gpu_busy)).advice
