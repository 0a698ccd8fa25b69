"""An ingress process, as the parent starts it."""

import os

from ortserve.app.ingress.boot import IngressBoot
from ortserve.workers.ipc.boot import enter

boot = enter(IngressBoot)
# gRPC would log each failed handshake, and stop its threads whenever a pipeline forks.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# Only now, so that any thread which the imports start is born on this process's cores.
from ortserve.app.ingress.process import run  # noqa: E402

run(boot)
