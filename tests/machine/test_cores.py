import os

import pytest

from ortserve.app.machine.cores import Cores, read_cores, read_quota

V1 = "cpu/kubepods/pod"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "50000 100000"}, 0.5),
        ("0::/a", {"a/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, None),
        ("3:cpuset:/\n2:cpu,cpuacct:/kubepods/pod", v1(V1, 300000), 3),
        ("2:cpu:/kubepods/pod", v1(V1, -1) | v1("cpu/kubepods", 400000), 4),
        ("2:cpu:/kubepods/pod", v1(V1, -1), None),
        # The host's name for the group, with only the container's own part mounted.
        ("2:cpu,cpuacct:/docker/abc", v1("cpu", 150000), 1.5),
        ("2:cpu:/docker/abc/job", v1("cpu", 400000) | v1("cpu/job", 200000), 2),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, membership, files, quota):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "count"), [(None, 8), (2.5, 2), (0.25, 1), (64, 8)])
def test_only_whole_cores_within_both_limits_are_counted(quota, count):
    assert Cores(tuple(range(8)), quota).count == count


def test_a_system_without_affinity_masks_has_all_its_cores(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert read_cores().count == os.cpu_count()
    assert read_quota(tmp_path) is None
