"""A model's life: its state and an event in, its next state and one step out. No I/O, no clock.

The outcome of a step is the next event, until no step follows. Throughout:

- What is being served goes on until its replacement is up, and goes on if that fails.
- No version takes traffic that was meant for a larger share, however the others fail.
"""

from collections.abc import Hashable
from math import inf
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ortserve.app.catalogue.repository import pins_version
from ortserve.app.formats.entry import Listing, ModelEntry

# How often one load starts afresh, where the files change under it.
TRIES_PER_LOAD = 3
# When a model that lacked memory or a worker is tried again.
RETRY_SECONDS = 30.0

Cause: TypeAlias = Literal[
    "found",  # The server is starting, and reads its settings.
    "start",  # The server is starting, and loads what it has read.
    "awaited",  # It was missing at the start, and its files may be arriving.
    "load",  # A load request.
    "unload",  # An unload request.
    "watch",  # Under --watch, its files have settled.
    "mend",  # Without it, they have settled after a failure.
    "demand",  # A request waits for it.
    "rewritten",  # A pipeline's data changed as the ingresses read it.
    "stale",  # A new ingress would read other files than its peers did.
    "fault",  # No further worker can load one of its loads.
    "crowded",  # The memory of one of its loads' tokenizers is needed.
]


class Life(Struct, frozen=True):
    # What the ingresses have been told.
    listing: Listing
    # From the last reading that succeeded.
    entries: list[ModelEntry] = []
    # The fingerprint of its files, when they were last read.
    files: Hashable = None
    # The config of a load request, and the fingerprint when it came.
    config: str | None = None
    config_files: Hashable = None
    unloaded: bool = False
    failures: int = 0
    # Why the last load failed, and in which version, if that is known.
    problem: str = ""
    problem_version: str = ""
    # It has gone wrong, so its files are followed even without --watch.
    recovering: bool = False
    # For a problem that may pass by itself.
    retry_at: float = inf


class Facts(NamedTuple):
    now: float
    # The fingerprint of its files. None where they are gone.
    files: Hashable
    # Its loads that no worker holds, and none can load.
    lost: frozenset[int] = frozenset()
    # Under --model-memory.
    on_demand: bool = False


class BringUp(Struct, frozen=True):
    """Read its files unless `entries` are given, and bring those up beside what is being served."""

    cause: Cause
    config: str | None
    # All but the reading is left to its first request.
    lazily: bool = False
    entries: list[ModelEntry] | None = None
    # The entries are what is left without a broken version.
    partial: bool = False
    tries: int = 1


class Switch(NamedTuple):
    """Switch the ingresses to the new state's listing, and then free the loads that it lacks."""

    retired: frozenset[int]


class Trigger(NamedTuple):
    cause: Cause
    config: str | None = None
    load_id: int | None = None


class BroughtUp(NamedTuple):
    step: BringUp
    listing: Listing
    entries: list[ModelEntry]


class Failure(NamedTuple):
    # None where an ingress could not prepare what it was to serve.
    step: BringUp | None
    problem: str
    # As far as they were read.
    entries: tuple[ModelEntry, ...] = ()
    version: str = ""
    may_pass: bool = False
    files_changed: bool = False


Event: TypeAlias = Trigger | BroughtUp | Failure
Next: TypeAlias = tuple[Life, BringUp | Switch | None]


def advance(life: Life, event: Event, facts: Facts) -> Next:
    if isinstance(event, BroughtUp):
        return _on_loaded(life, event)
    if isinstance(event, Failure):
        return _on_failed(life, event, facts)
    if event.load_id is not None and event.load_id not in load_ids(life.listing):
        return life, None
    return _on_trigger(life, event, facts)


def load_ids(listing: Listing) -> frozenset[int]:
    return frozenset(model.load_id for model in listing.served)


def _on_trigger(life: Life, trigger: Trigger, facts: Facts) -> Next:
    cause, listing = trigger.cause, life.listing
    # As in Triton, a config lasts until the files change. A pin is there to keep those out.
    same_files, pinned = facts.files == life.config_files, pins_version(life.config)
    reload = BringUp(cause, life.config if pinned or same_files else None)
    match cause:
        case "found":
            return _load(life, replace(reload, lazily=True), facts)
        case "start" if listing.on_demand and not facts.on_demand:
            return life, replace(reload, entries=life.entries)
        case "awaited":
            return replace(life, recovering=True), None
        case "load":
            kept = life.config if same_files and trigger.config is None else trigger.config
            return _load(life, BringUp(cause, kept), facts)
        case "unload":
            return _unload(life, None)
        case "watch" if facts.files is None:
            # A folder that is being replaced is gone for a while.
            return _unload(replace(life, files=None), life.config if pinned else None)
        case "watch" | "mend" if facts.files != life.files or facts.now > life.retry_at:
            lazily = facts.on_demand and not listing.served
            return _load(life, replace(reload, lazily=lazily), facts)
        case "demand" if listing.on_demand or facts.lost:
            return _load(life, reload, facts)
        case "rewritten" | "stale":
            return _load(life, reload, facts)
        case "fault":
            return _load(replace(life, recovering=True), reload, facts)
        case "crowded":
            return _publish(life, Listing(listing.name, listing.task, on_demand=True))
    return life, None


def _on_loaded(life: Life, loaded: BroughtUp) -> Next:
    step = loaded.step
    life = replace(life, entries=loaded.entries, config=step.config, unloaded=False)
    if step.cause == "load":
        life = replace(life, config_files=life.files)
    if step.partial:
        return _publish(replace(life, recovering=True), loaded.listing)
    return _publish(replace(life, problem="", problem_version="", recovering=False), loaded.listing)


def _on_failed(life: Life, failed: Failure, facts: Facts) -> Next:
    step, listing = failed.step, life.listing
    if not (step and step.partial):
        if step and failed.files_changed and step.tries < TRIES_PER_LOAD:
            # Workers may have read two different files.
            return _load(life, replace(step, entries=None, tries=step.tries + 1), facts)
        life = replace(life, problem=failed.problem, problem_version=failed.version)
        retry_at = facts.now + RETRY_SECONDS if failed.may_pass else inf
        life = replace(life, failures=life.failures + 1, retry_at=retry_at)
    if step is None:
        return _withdraw(life)
    if not listing.served and (sound := _without_version(failed.entries, failed.version)):
        # With no older load to go on serving, a broken canary must not take the rest with it.
        return life, replace(step, entries=sound, partial=True)
    if step.cause == "load":
        return life, None
    if step.cause in ("found", "stale") or listing.on_demand or listing.problem:
        return _withdraw(life)
    return _drop(life, facts.lost) if facts.lost else (life, None)


def _load(life: Life, step: BringUp, facts: Facts) -> Next:
    return replace(life, files=facts.files, retry_at=inf), step


def _publish(life: Life, listing: Listing) -> Next:
    return replace(life, listing=listing), Switch(load_ids(life.listing) - load_ids(listing))


def _unload(life: Life, config: str | None) -> Next:
    life = replace(life, config=config, unloaded=True, recovering=False, retry_at=inf)
    life, nothing = replace(life, problem="", problem_version=""), Listing(life.listing.name)
    return (life, None) if life.listing == nothing else _publish(life, nothing)


def _withdraw(life: Life) -> Next:
    """Requests get its problem, until its files are mended."""
    name, task = life.listing.name, life.listing.task
    problem = f"model {name!r} is unavailable: {life.problem}"
    return _publish(replace(life, recovering=True), Listing(name, task, problem=problem))


def _drop(life: Life, lost: frozenset[int]) -> Next:
    """Its other versions go on. A pipeline cannot, without one of its own models."""
    served = life.listing.served
    left = [model for model in served if model.load_id not in lost]
    shares = [[model.entry.traffic or 0 for model in models] for models in (left, served)]
    if not left or left[-1].entry.owner or max(shares[1]) not in shares[0]:
        return _withdraw(life)
    return _publish(life, replace(life.listing, served=left))


def _without_version(entries: tuple[ModelEntry, ...], broken: str) -> list[ModelEntry]:
    """The others with all the traffic, provided that the largest share is among them."""
    shares = {each.version: each.traffic for each in entries if each.traffic is not None}
    left = {version: share for version, share in shares.items() if version != broken}
    if broken not in shares or max(shares.values()) not in left.values():
        return []
    total = sum(left.values())
    return [replace(e, traffic=left[e.version] / total) for e in entries if e.version in left]
