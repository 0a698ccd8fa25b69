"""Sends prepared HTTP requests and times the replies, at a few microseconds of CPU each."""

import asyncio
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from time import monotonic, process_time
from typing import cast
from urllib.parse import urlsplit

import httptools
import httpx
import numpy as np

from ortserve.app.errors import UserError

# Stands for a request whose connection closed, or that was never answered.
NO_REPLY = 0
# How long replies are awaited after the last request: longer than the default deadline.
PATIENCE_SECONDS = 45.0
MOST_CONNECTIONS = 4000


@dataclass
class Measurement:
    seconds: float = 0.0
    statuses: Counter[int] = field(default_factory=Counter)
    # For each 200: which request it answered, when that was due, and how long it took from then.
    answers: list[tuple[int, float, float]] = field(default_factory=list)
    # How long after its time each request left. Only an open loop has such times.
    delays: list[float] = field(default_factory=list)
    # Of one core, by the generator itself.
    cpu_share: float = 0.0

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    def latency(self, percentile: float) -> float:
        return float(np.percentile([took for _, _, took in self.answers] or [np.nan], percentile))

    def generator_is_the_limit(self) -> bool:
        if not self.answers:
            return False
        late = float(np.percentile(self.delays or [0.0], 90))
        return self.cpu_share > 0.85 or late > max(0.005, self.latency(50) / 2)


def http_request(url: str, body: bytes, headers: Mapping[str, str]) -> bytes:
    parts = httpx.URL(url)
    fields = {"Host": parts.netloc.decode(), "Content-Length": str(len(body)), **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST {parts.raw_path.decode()} HTTP/1.1\r\n{lines}\r\n".encode() + body


class _Caller(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, load: "LoadPattern") -> None:
        self._load = load
        self._parser = httptools.HttpResponseParser(self)
        self.asked: tuple[int, float] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._load.replied(self, self._parser.get_status_code(), self._parser.should_keep_alive())

    def connection_lost(self, exc: Exception | None) -> None:
        self._load.replied(self, NO_REPLY, reusable=False)


class LoadPattern:
    """One measurement. The requests are sent in turn, again and again."""

    def __init__(self, url: str, requests: Sequence[bytes]) -> None:
        self._url = urlsplit(url)
        self._requests = cycle(enumerate(requests))
        self._result = Measurement()
        self._callers: set[_Caller] = set()
        self._idle: list[_Caller] = []
        self._opening: set[asyncio.Task[None]] = set()
        self._unanswered = 0
        self._quiet = asyncio.Event()
        # A closed loop sends again on each reply, until this time or this many more requests.
        self._until = 0.0
        self._left = 0
        self._started = self._last_reply = self._cpu = 0.0

    async def closed_loop(
        self, connections: int, seconds: float, most: int = 1 << 60
    ) -> Measurement:
        """Each connection sends as soon as it has its answer. This finds the capacity."""
        await self._begin(connections)
        self._until, self._left = self._started + seconds, most - connections
        for _ in range(connections):
            self._send(monotonic())
        return await self._end(seconds)

    async def open_loop(self, rate: float, seconds: float, seed: int = 0) -> Measurement:
        """Poisson arrivals, whatever the server does.

        Latency counts from when a request was due, so a stall cannot hide by holding others back.
        """
        await self._begin(min(256, int(rate / 5) + 4))
        rng, due = random.Random(seed), self._started
        while (due := due + rng.expovariate(rate)) < self._started + seconds:
            # Timers are good to a millisecond, so what is due within half of one goes early.
            await asyncio.sleep(max(0.0, due - monotonic() - 0.0005))
            now = monotonic()
            self._result.delays.append(max(0.0, now - due))
            self._send(min(due, now))
        result = await self._end(0)
        result.seconds = max(result.seconds, seconds)
        return result

    def replied(self, caller: _Caller, status: int, reusable: bool) -> None:
        asked, caller.asked = caller.asked, None
        if reusable:
            self._idle.append(caller)
        elif caller in self._callers:
            self._callers.remove(caller)
            caller.transport.close()
        if asked:
            self._count(status, *asked)

    def _count(self, status: int, index: int, due: float) -> None:
        now = self._last_reply = monotonic()
        self._result.statuses[status] += 1
        if status == 200:
            self._result.answers.append((index, due, now - due))
        self._unanswered -= 1
        if now < self._until and self._left > 0 and status != NO_REPLY:
            self._left -= 1
            self._send(now)
        elif not self._unanswered:
            self._quiet.set()

    def _send(self, due: float) -> None:
        index, request = next(self._requests)
        self._unanswered += 1
        self._quiet.clear()
        while self._idle:
            if (caller := self._idle.pop()) in self._callers:
                caller.asked = (index, due)
                caller.transport.write(request)
                return
        if len(self._callers) + len(self._opening) >= MOST_CONNECTIONS:
            self._count(NO_REPLY, index, due)
            return
        task = asyncio.create_task(self._connect_and_send(index, request, due))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    async def _connect_and_send(self, index: int, request: bytes, due: float) -> None:
        try:
            caller = await self._connect()
        except OSError:
            self._count(NO_REPLY, index, due)
            return
        caller.asked = (index, due)
        caller.transport.write(request)

    async def _connect(self) -> _Caller:
        url, secure = self._url, self._url.scheme == "https"
        _, caller = await asyncio.get_running_loop().create_connection(
            lambda: _Caller(self),
            url.hostname or "",
            url.port or (443 if secure else 80),
            ssl=secure or None,
        )
        self._callers.add(caller)
        return caller

    async def _begin(self, connections: int) -> None:
        try:
            self._idle = [await self._connect() for _ in range(connections)]
        except OSError as error:
            raise UserError(f"Cannot connect to {self._url.netloc}: {error}") from None
        self._started = self._last_reply = monotonic()
        self._cpu = process_time()

    async def _end(self, seconds: float) -> Measurement:
        if self._unanswered:
            await asyncio.wait(
                [asyncio.ensure_future(self._quiet.wait())], timeout=seconds + PATIENCE_SECONDS
            )
        result = self._result
        result.seconds = max(self._last_reply - self._started, 1e-6)
        result.cpu_share = (process_time() - self._cpu) / (monotonic() - self._started)
        result.statuses.update([NO_REPLY] * self._unanswered)
        for caller in list(self._callers):
            caller.asked = None
            caller.transport.abort()
        return result
