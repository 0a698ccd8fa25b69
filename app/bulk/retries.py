"""Sends requests to a server that may be busy or restarting, a bounded number at a time."""

import asyncio
import contextlib
import random
import time
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from ortserve.app.bulk.report import say
from ortserve.app.errors import Failed, Invalid, TooLarge, UserError
from ortserve.app.protocol.wording import clip

# How long one request may go unanswered, retries included.
PATIENCE = 300.0
_TRANSIENT = (408, 429, 502, 503, 504)


class Retrying:
    def __init__(self, client: httpx.AsyncClient, concurrency: int) -> None:
        self._client = client
        self._in_flight = asyncio.Semaphore(concurrency)
        self._address = client.base_url.copy_with(userinfo=b"")
        self._has_answered = False
        # A Retry-After speaks of the server, so it holds back every request.
        self._not_before = 0.0
        self._said = -PATIENCE

    async def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """A 200. Raises a RequestError if the rows are to blame, and otherwise UserError."""
        async with self._in_flight:
            give_up, pause, failures = time.monotonic() + PATIENCE, 0.1, 0
            while True:
                while (wait := self._not_before - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                response, cause = await self._try(method, path, options)
                if response is not None:
                    failures += response.status_code == 500
                    # Only a 500 that comes again is laid at the rows' door.
                    again = response.status_code == 500 and failures == 1
                    if response.status_code not in _TRANSIENT and not again:
                        return self._checked(response)
                asked = _retry_after(response)
                wait = pause * random.uniform(0.5, 1) if asked is None else max(asked, 0.05)
                if time.monotonic() + wait > give_up:
                    raise UserError(f"{self._address} gave no answer in {PATIENCE:.0f} s: {cause}")
                self._hold_back(wait, cause)
                pause = min(2 * pause, 5.0)

    async def _try(
        self, method: str, path: str, options: dict[str, Any]
    ) -> tuple[httpx.Response | None, str]:
        try:
            response = await self._client.request(method, path, **options)
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            if not self._has_answered:
                raise UserError(f"cannot reach {self._address}: {cause}") from None
            return None, cause
        self._has_answered = True
        return response, f"status {response.status_code}"

    def _hold_back(self, wait: float, cause: str) -> None:
        now = time.monotonic()
        self._not_before = max(self._not_before, now + wait)
        if now - self._said > 10:
            self._said = now
            say(f"Retrying in {wait:.1f} s: {cause}")

    def _checked(self, response: httpx.Response) -> httpx.Response:
        status = response.status_code
        if status == 200:
            return response
        text = _error_text(response)
        kind = {400: Invalid, 413: TooLarge, 500: Failed}.get(status)
        if kind and response.request.method == "POST":
            raise kind(text)
        advice = ". Pass its key with --api-key" if status == 401 else ""
        raise UserError(f"{self._address} answered {status}: {text}{advice}")


def _retry_after(response: httpx.Response | None) -> float | None:
    value = "" if response is None else response.headers.get("retry-after", "")
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    try:
        return parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None


def _error_text(response: httpx.Response) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        error = response.json()["error"]
        return clip(str(error["message"] if isinstance(error, dict) else error), 500)
    return response.reason_phrase
