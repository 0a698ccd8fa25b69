"""The limits of the container that this process runs in, from cgroups v1 or v2."""

import contextlib
from pathlib import Path, PurePosixPath

import psutil


def memory_limit(root: Path = Path("/")) -> int:
    """Where every default budget starts: the container's limit, or else the machine's memory."""
    limits = [psutil.virtual_memory().total]
    for folder in cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def cgroup_folders(root: Path, controller: str) -> list[Path]:
    """Of this process's group and of those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    folders = []
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        parts = PurePosixPath(name).parts[1:]
        # A container without a cgroup namespace sees the host's name for its group, while the
        # mount starts somewhere along that name.
        starts = (start for start in range(len(parts)) if mount.joinpath(*parts[start:]).is_dir())
        parts = parts[next(starts, len(parts)) :]
        folders += [mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]
    return folders
