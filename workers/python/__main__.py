"""An instance's process, as its ingress starts it."""

import logging

from ortserve.workers.ipc.boot import enter
from ortserve.workers.ipc.python_model import InstanceBoot

boot = enter(InstanceBoot)
# The model sets logging up as it likes. Our own lines go through the pipe.
logging.root.handlers.clear()

from ortserve.workers.python.instance import run  # noqa: E402

run(boot.pipe)
