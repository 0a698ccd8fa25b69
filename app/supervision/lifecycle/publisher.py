"""Tells the ingresses what is served under each name."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import Literal

import msgspec

from ortserve.app.errors import UserError
from ortserve.app.formats.entry import Listing
from ortserve.app.supervision.processes.ingress import Ingress
from ortserve.workers.ipc import messages


class Publisher:
    """Every ingress prepares a model before any serves it, so none need be switched back."""

    def __init__(self, ingresses: Sequence[Ingress]) -> None:
        self._ingresses = ingresses
        self._ids = count(1)

    async def prepare(self, listing: Listing) -> None:
        """Has tokenizers read and pipelines imported. Raises UserError."""
        for error in (await self._send(self._ingresses, [listing], "prepare")).values():
            raise UserError(error)

    async def commit(self, listing: Listing) -> str | None:
        """Returns once no request uses a load that it retires, with any ingress's error."""
        return (await self._send(self._ingresses, [listing], "commit")).get(listing.name)

    async def first(self, ingresses: Sequence[Ingress], listings: list[Listing]) -> dict[str, str]:
        """For ingresses that have just started. Returns their errors by name."""
        return await self._send(ingresses, listings, "first")

    async def _send(
        self,
        ingresses: Sequence[Ingress],
        listings: list[Listing],
        step: Literal["prepare", "commit", "first"],
    ) -> dict[str, str]:
        encoded = msgspec.Raw(msgspec.msgpack.encode(listings))
        message = messages.Publish(next(self._ids), encoded, step)
        replies = await asyncio.gather(*(ingress.publish(message) for ingress in ingresses))
        errors = {name: error for reply in replies for name, error in (reply or {}).items()}
        if None in replies and step == "prepare" and not listings[0].served[-1].entry.load_spec:
            # Were it served, every new ingress might end the same way.
            return {listings[0].name: "an ingress process ended while it imported the code"}
        return errors
