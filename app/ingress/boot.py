"""What an ingress process is told when it starts."""

from ortserve.app.settings import Settings
from ortserve.workers.ipc.boot import Boot


class IngressBoot(Boot, kw_only=True):
    index: int
    # Descriptors.
    arena: int
    fd_socket: int
    listener: int
    settings: Settings
    # A GPU's worker page-locks what it uses of the arena.
    arena_is_locked: bool
    # It takes a dead one's place in a server that is already serving.
    replacement: bool = False
