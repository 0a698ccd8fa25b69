"""The processor cores that this process may use: its affinity mask, and its cgroup's quota."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from ortserve.workers.ipc.cgroups import cgroup_folders


@dataclass(frozen=True)
class Cores:
    # Where threads may run. Neighbours in this order share a physical core, then a socket.
    allowed: tuple[int, ...]
    # Seconds of CPU time that may be spent each second; None where nothing limits it.
    quota: float | None = None

    @property
    def count(self) -> int:
        """How many threads can be busy at once without being throttled."""
        return max(1, int(min(len(self.allowed), self.quota or len(self.allowed))))


def read_cores() -> Cores:
    if not hasattr(os, "sched_getaffinity"):
        return Cores(tuple(range(os.cpu_count() or 1)))
    return Cores(tuple(sorted(os.sched_getaffinity(0), key=_position)), read_quota())


def read_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota of this process's cgroup and of those above it, v1 or v2."""
    quotas = []
    for folder in cgroup_folders(root, "cpu"):
        with contextlib.suppress(OSError, ValueError):
            allowance, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(allowance) / int(period))
        with contextlib.suppress(OSError, ValueError):
            allowance = (folder / "cpu.cfs_quota_us").read_text()
            quotas.append(int(allowance) / int((folder / "cpu.cfs_period_us").read_text()))
    return min((quota for quota in quotas if quota > 0), default=None)


def _position(core: int) -> tuple[int, int, int]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        socket = int((topology / "physical_package_id").read_text())
        return socket, int((topology / "core_id").read_text()), core
    except (OSError, ValueError):
        return 0, core, core
