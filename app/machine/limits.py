"""Limits of the process that are set too low for a server."""

import resource

from ortserve.app.errors import UserError
from ortserve.app.settings import GIB, MIB, Settings, size_text
from ortserve.workers.ipc.cgroups import memory_limit
from ortserve.workers.ipc.logs import log

# More than enough, and below what macOS refuses.
_DESCRIPTORS = 65536
# The addresses that a worker takes for itself before it has loaded a model.
_WORKER_ADDRESSES = GIB


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def worker_memory(arenas: int, workers: int) -> int:
    """Each worker's share of what the requests in flight leave of the container's memory."""
    whole = memory_limit()
    # An arena's pages cost nothing until they are used, so --memory may be set generously.
    return max(whole - arenas, whole // 2) // workers


def arena_size(settings: Settings, ingresses: int) -> int:
    """Each ingress's share of the memory. The default gives way to a limit; `--memory` does not."""
    # An ingress can grow by twice its share, and the models need the other half.
    default = min(max(2, ingresses) * GIB, memory_limit() // 4)
    size = (settings.memory or default) // ingresses
    file, space = (resource.getrlimit(k)[0] for k in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS))
    rooms = []
    if file != resource.RLIM_INFINITY:
        rooms.append((file, f"ulimit -f ({size_text(file)})"))
    if space != resource.RLIM_INFINITY:
        # Every worker maps every arena. The default leaves most of the addresses to the models.
        spare = max(0, space - _WORKER_ADDRESSES) // (1 if settings.memory else 4)
        rooms.append((spare // ingresses, f"ulimit -v ({size_text(space)})"))
    room, limit = min(rooms, default=(size, ""))
    if size <= room:
        return size
    most = size_text(room * ingresses)
    if settings.memory or room < MIB:
        raise UserError(
            f"--memory is {size_text(size * ingresses)}, and {limit} leaves room for {most}. "
            "Lower --memory, or raise that limit."
        )
    log.warning("%s lowers the memory for requests in flight (--memory) to %s", limit, most)
    return room
