from dataclasses import replace

import pytest

from app.metrics.bottleneck import Signs, diagnose

LIGHT = Signs(100, 0.2, 0, 0.3, 0, 0.1, 0.05, queueing=False)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "too few clients"),
        ({"requests_per_second": 0, "worker_busy": 0}, "idle"),
        # A batching worker is busy from light load on.
        ({"worker_busy": 0.95}, "too few clients"),
        ({"worker_busy": 0.95, "queueing": True}, "device"),
        ({"load": 2, "worker_busy": 1, "shed_share": 0.5}, "device"),
        ({"load": 0.9, "worker_busy": 1, "padding_share": 0.5}, "padding"),
        ({"ingress_cpu": 0.95}, "ingress CPU"),
        ({"scheduler_cpu": 0.95, "ingress_cpu": 0.6}, "scheduler CPU"),
        ({"shed_share": 0.9}, "deadline"),
        ({"shed_share": 0.9, "load": 70}, "deadline"),
    ],
)
def test_the_bottleneck_is_named(changes, name):
    assert diagnose(replace(LIGHT, **changes)).name == name
