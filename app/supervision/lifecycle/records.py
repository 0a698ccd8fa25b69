"""What is known of each model by its name, and how that reads in /status and the index."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ortserve.app.catalogue import Catalogue
from ortserve.app.catalogue.repository import pins_version
from ortserve.app.formats.entry import ServedModel
from ortserve.app.metrics.ledger import ModelRow, State
from ortserve.app.supervision.lifecycle.rules import Life


@dataclass(eq=False)
class ModelRecord:
    name: str
    life: Life
    # Held while what is served under this name changes. No other model ever waits for it.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    loading: bool = False
    # Its code, imported ahead of its load.
    imported: list[ServedModel] = field(default_factory=list)

    @property
    def served(self) -> list[ServedModel]:
        return self.life.listing.served

    def rows(self, copies: Callable[[int], int]) -> Iterator[ModelRow]:
        life, pinned = self.life, pins_version(self.life.config)
        elsewhere = life.problem_version not in ("", *(m.entry.version for m in self.served))
        for model in self.served:
            workers = copies(model.load_id)
            state: State = "ready" if workers or not model.entry.load_spec else "standby"
            reason = "" if elsewhere or model.entry.owner else life.problem
            yield ModelRow(self.name, model.entry, state, reason, workers, pinned, model)
        if life.listing.on_demand:
            state = "loading" if self.loading else "standby"
            for entry in (entry for entry in life.entries if not entry.owner):
                yield ModelRow(self.name, entry, state, life.problem, pinned=pinned)
        elif self.loading and not self.served:
            yield ModelRow(self.name, None, "loading", "", version=life.problem_version)
        elif elsewhere or not self.served:
            state = "failed" if life.problem else "unloaded"
            reason = life.problem or ("unloaded" if life.unloaded else "not loaded")
            yield ModelRow(self.name, None, state, reason, version=life.problem_version)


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
