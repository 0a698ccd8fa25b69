"""An ingress process, as the parent starts it."""

from app.http.boot import IngressBoot
from workers.ipc.boot import enter

boot = enter(IngressBoot)

# Only now, so that any thread which the imports start is born on this process's cores.
from app.http.process import run  # noqa: E402

run(boot)
