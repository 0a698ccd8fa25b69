"""The one way to say that a tuned path failed its check, and a plainer one serves in its place.

The log has it at once. The worker's loop passes it on to `inspect`, `/status` and the metrics.
"""

from msgspec.structs import replace

from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.traits import DROPPED, Finding, ModelTraits

# By model: what the scheduler has not been told yet.
untold: dict[str, list[Finding]] = {}


def drop(model: str, path: str, reason: str) -> None:
    """`path` labels a metric, so it is a fixed name such as "CUDA graphs". Sizes go in `reason`."""
    log.warning("%s: dropped %s for a plainer path: %s", model, path, reason)
    untold.setdefault(model, []).append(Finding(DROPPED, path, reason))


def with_dropped(traits: ModelTraits, model: str) -> ModelTraits:
    """The traits, with a line in their report for each path that their load has dropped."""
    lines = [line for line in untold.get(model, ()) if line not in traits.report]
    return replace(traits, report=(*traits.report, *lines))
