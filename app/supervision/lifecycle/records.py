"""What is known of each model by its name, and how that reads in /status and the index."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from math import inf

from ortserve.app.catalogue import Catalogue
from ortserve.app.catalogue.repository import pins_version
from ortserve.app.formats.entry import Listing, ModelEntry, ServedModel
from ortserve.app.metrics.ledger import ModelRow, State


@dataclass(eq=False)
class Record:
    name: str
    # Held while what is served under this name changes. No other model ever waits for it.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # What the ingresses have been told.
    listing: Listing = field(init=False)
    # From the last reading that succeeded.
    entries: list[ModelEntry] = field(default_factory=list)
    # Of its files, when they were last read.
    fingerprint: Hashable = None
    # The config of a load request, and the fingerprint when it came.
    config: str | None = None
    config_fingerprint: Hashable = None
    # Its code, imported ahead of its load.
    imported: list[ServedModel] = field(default_factory=list)
    loading: bool = False
    unloaded: bool = False
    # Why the last load failed, and in which version, if that is known.
    problem: str = ""
    problem_version: str = ""
    # It went wrong while in service, so it is followed even without --watch.
    recovering: bool = False
    # For a problem that may pass by itself.
    retry_at: float = inf

    def __post_init__(self) -> None:
        self.listing = Listing(self.name)

    @property
    def served(self) -> list[ServedModel]:
        return self.listing.served

    @property
    def state(self) -> State:
        """Where no version is served."""
        if self.loading:
            return "loading"
        if self.listing.on_demand:
            return "standby"
        return "failed" if self.problem else "unloaded"

    def rows(self, copies: Callable[[int], int]) -> Iterator[ModelRow]:
        pinned, shown = pins_version(self.config), [model.entry for model in self.served]
        elsewhere = self.problem_version not in ("", *(entry.version for entry in shown))
        for model in self.served:
            workers = copies(model.load_id)
            state: State = "ready" if workers or not model.entry.load_spec else "standby"
            reason = "" if elsewhere or model.entry.owner else self.problem
            yield ModelRow(self.name, model.entry, state, reason, workers, pinned, model)
        if self.served:
            if elsewhere:
                yield ModelRow(
                    self.name, None, "failed", self.problem, version=self.problem_version
                )
        elif self.listing.on_demand:
            for entry in (entry for entry in self.entries if not entry.owner):
                yield ModelRow(self.name, entry, self.state, self.problem, pinned=pinned)
        else:
            reason = self.problem or ("unloaded" if self.unloaded else "not loaded")
            reason = "" if self.loading else reason
            yield ModelRow(self.name, None, self.state, reason, version=self.problem_version)


def with_the_unloaded(rows: list[ModelRow], catalogue: Catalogue) -> list[ModelRow]:
    """Adds the models that only the repository has, and drops those that it has no longer."""
    on_disk, known = set(catalogue.names()), {row.name for row in rows}
    rows = [row for row in rows if row.entry or row.name in on_disk or row.state == "failed"]
    return rows + [ModelRow(n, None, "unloaded", "not loaded") for n in sorted(on_disk - known)]


def index(rows: list[ModelRow], catalogue: Catalogue) -> list[dict[str, str]]:
    """Triton's repository index. A model that loads on demand takes requests, so it is READY."""
    by_name: dict[str, list[dict[str, str]]] = {}
    for row in with_the_unloaded(rows, catalogue):
        if not (row.entry and row.entry.owner):
            state = "READY" if row.entry else "LOADING" if row.state == "loading" else "UNAVAILABLE"
            fields = {"name": row.name, "version": row.version, "state": state}
            fields |= {"reason": row.reason}
            by_name.setdefault(row.name, []).append({k: v for k, v in fields.items() if v})
    for name, listed in by_name.items():
        if listed[0]["state"] == "READY":
            shown = [each.get("version") for each in listed]
            listed += [
                {"name": name, "version": version, "state": "UNAVAILABLE", "reason": "not loaded"}
                for version in catalogue.versions(name)
                if version not in shown
            ]
    return [row for name in sorted(by_name) for row in by_name[name]]
