"""The models that an ingress serves, by name, and which version a request gets."""

import asyncio
from bisect import bisect
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from ortserve.app.errors import LoadFailure, NotFound, NotLoaded, Unavailable, UserError
from ortserve.app.formats.entry import Listing, ServedModel
from ortserve.app.inference.model import Model
from ortserve.workers.ipc.logs import log

# Steps of this size around a circle give every share closely over any stretch of requests, and
# fall into step with no client's rhythm.
_GOLDEN_STEP = (5**0.5 - 1) / 2


class _Split:
    def __init__(self, versions: list[Model]) -> None:
        self._versions = versions
        self._ends = list(accumulate(model.entry.traffic or 0.0 for model in versions))
        self._place = 0.0

    def next(self) -> Model:
        self._place = (self._place + _GOLDEN_STEP) % 1
        return self._versions[
            bisect(self._ends, self._place * self._ends[-1], hi=len(self._ends) - 1)
        ]


class Directory:
    def __init__(self, prepare: Callable[[ServedModel], Any]) -> None:
        # Under None is the version with the largest share, or else the highest.
        self.by_name: dict[tuple[str, str | None], Model] = {}
        self.splits: dict[str, _Split] = {}
        self._prepare = prepare
        self._listings: dict[str, Listing] = {}
        self._models: dict[str, list[Model]] = {}
        # Prepared, and not yet committed.
        self._waiting: dict[str, list[Model]] = {}
        self._publish_ids: dict[str, int] = {}

    def models(self) -> list[Model]:
        every = (model for models in self._models.values() for model in models)
        return sorted(every, key=lambda model: (model.name, int(model.version)))

    def tasks(self) -> dict[str, str]:
        """The task of each model that takes requests, by name, whether or not it is loaded."""
        listed = sorted(self._listings.items())
        return {name: each.task for name, each in listed if each.served or each.on_demand}

    def absence(self, name: str, version: str | None) -> NotFound | Unavailable:
        """Why there is no such model."""
        listing = self._listings.get(name) or Listing(name)
        if listing.problem:
            return LoadFailure(name, listing.problem)
        if listing.on_demand:
            return NotLoaded(name)
        if versions := [each.version for each in self._models.get(name, ()) if each.name == name]:
            return NotFound(
                f"model '{name}' has no version '{str(version)[:40]}': it has {', '.join(versions)}"
            )
        names = list(self.tasks())
        served = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        return NotFound(f"unknown model '{name[:200]}': this server has {served or 'none'}")

    async def prepare(self, listing: Listing) -> list[Model]:
        """Raises UserError."""
        name, models = listing.name, []
        known = [*self._waiting.get(name, ()), *self._models.get(name, ())]
        for served in listing.served:
            model = next((model for model in known if model.served == served), None)
            models.append(model or await asyncio.to_thread(self._make, served))
        if models:
            self._waiting[name] = models
        return models

    def commit(self, publish_id: int, listing: Listing, models: list[Model]) -> list[Model]:
        """Returns the models that it replaces."""
        name = listing.name
        if publish_id < self._publish_ids.get(name, 0):
            return []
        self._publish_ids[name], self._listings[name] = publish_id, listing
        # A pipeline that loads on demand has been imported already.
        if not listing.on_demand:
            self._waiting.pop(name, None)
        old, self._models[name] = self._models.get(name, []), models
        for model in old:
            for version in (model.version, None):
                self.by_name.pop((model.name, version), None)
        for model in sorted(models, key=lambda each: (each.entry.traffic or 0, int(each.version))):
            self.by_name[model.name, model.version] = self.by_name[model.name, None] = model
        self.splits.pop(name, None)
        if len(sharing := [model for model in models if model.entry.traffic]) > 1:
            self.splits[name] = _Split(sharing)
        return [model for model in old if model not in models]

    def _make(self, served: ServedModel) -> Model:
        try:
            return Model(served, self._prepare(served))
        except UserError:
            raise
        except Exception as error:
            log.exception("preparing %s failed", served.entry.name)
            raise UserError(str(error) or type(error).__name__) from None
