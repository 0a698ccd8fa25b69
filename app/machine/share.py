"""What the server may use of the machine, for processes that its pinned children start."""

import json
import os
from collections.abc import Iterable

_VARIABLE = "_ORTSERVE_SHARE"


def record(devices: Iterable[str]) -> None:
    """Before this process confines itself to the front's cores."""
    gpus = sorted({int(device[5:]) for device in devices if device.startswith("cuda:")})
    os.environ[_VARIABLE] = json.dumps([_own_cores(), gpus])


def cores() -> tuple[int, ...]:
    return tuple(_recorded()[0])


def gpus() -> list[int]:
    return _recorded()[1]


def _recorded() -> list[list[int]]:
    return json.loads(os.environ.get(_VARIABLE, "null")) or [_own_cores(), []]


def _own_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
