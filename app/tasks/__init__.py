"""One Task in each module or package here, found by being here. `triton` holds two more."""

from functools import cache
from importlib import import_module

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.manifest import TASK_MODULES, TASK_NAMES
from ortserve.app.formats.stamps import check_unchanged
from ortserve.app.task_api.task import Endpoint, Task
from ortserve.workers.ipc.logs import log


@cache
def all_tasks() -> dict[str, type[Task]]:
    """By name, in the order of their names."""
    return {name: _task_in(name) for name in TASK_NAMES}


def _task_in(name: str) -> type[Task]:
    module = import_module(f"{__name__}.{TASK_MODULES[name]}")
    classes = (value for value in vars(module).values() if isinstance(value, type))
    found = [c for c in classes if issubclass(c, Task) and c.__module__ == module.__name__]
    if len(found) != 1:
        raise TypeError(
            f"{module.__file__} must define one subclass of Task, and defines {len(found)}; "
            "code that several tasks use belongs in app/text, app/images or app/task_api"
        )
    return found[0]


@cache
def all_endpoints() -> tuple[Endpoint, ...]:
    by_path: dict[str, Endpoint] = {}
    for task in all_tasks().values():
        for endpoint in task.endpoints:
            if by_path.setdefault(endpoint.path, endpoint) != endpoint:
                raise TypeError(f"{endpoint.path} has another handler than the task {task.name}'s")
    return tuple(by_path.values())


def prepare(served: ServedModel) -> Task:
    """Made once in each ingress. It blocks, and raises UserError."""
    entry, kind = served.entry, all_tasks()[served.entry.task]
    try:
        task = kind(served)
    except UserError as error:
        if entry.task_stated or not kind.optional:
            raise
        log.warning("%s: %s is not served, only its tensors: %s", entry.name, kind.name, error)
        task = all_tasks()["tensors"](served)
    check_unchanged(entry.name, entry.files.ingress)
    return task
