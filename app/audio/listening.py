"""One recording's way through a model. Only a few of its windows are in memory at a time."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from threading import Event

from msgspec import Struct

from ortserve.app.audio import voice
from ortserve.app.audio.clock import Clock
from ortserve.app.audio.transcript import Segment, Transcript
from ortserve.app.audio.voice import SpeechWindow
from ortserve.app.errors import forget_frames
from ortserve.app.inference.call import Call
from ortserve.workers.ipc.spectrogram import RATE

# A request that states no deadline gets the default one for each so much sound.
_SECONDS_PER_DEADLINE = 30
# The samples that wait to be cut into a window, and those of the next two.
_READING_BYTES = 95 * RATE * 4
# A window holds up to 4 MB, and those of one recording may fill a quarter of the memory.
_MOST_WINDOWS, _MEMORY_PER_WINDOW = 64, 16 << 20


class Order(Struct, frozen=True, kw_only=True):
    """What a client asks of a transcript. What it leaves out is the model's saved setting."""

    language: str = ""
    prompt: str = ""
    temperature: float | None = None
    translate: bool | None = None
    # Whether the times of segments are wanted, and those of words.
    timed: bool = False
    words: bool = False


class Listener:
    """One model's part in the transcript of one recording."""

    # The longest window that it hears, and how many at once keep its workers busy.
    seconds: float
    at_once: int
    # An ISO 639-1 code, once it is known.
    language = ""

    def parts(self, window: SpeechWindow) -> list[SpeechWindow]:
        return [window]

    async def prepare(self, first: SpeechWindow) -> None:
        """Before any part is heard, where the recording has several."""

    async def hear(self, part: SpeechWindow) -> list[Segment]:
        raise NotImplementedError


class Allowance:
    """A call's deadline, which grows with all that it is found to have to hear."""

    def __init__(self, call: Call) -> None:
        self.call, self._windows = call, 0.0

    def add(self, windows: float) -> None:
        self._windows += windows
        self.call.extend(self._windows)


async def transcribe(
    allowance: Allowance,
    file: bytes,
    listener: Listener,
    say: Callable[[list[Segment]], Awaitable[None]] | None = None,
) -> Transcript:
    """`say` gets each window's segments, in order, as soon as they are sure."""
    from ortserve.app.audio.decoding import measure, samples

    call, clock, ended, segments = allowance.call, Clock(), Event(), list[Segment]()
    fitting = call.inference.slots.arena.size // _MEMORY_PER_WINDOW
    most = max(1, min(_MOST_WINDOWS, listener.at_once, fitting))
    pending = deque[asyncio.Task[list[Segment]]]()

    async def collect(leaving: int) -> None:
        while pending and (len(pending) > leaving or pending[0].done()):
            heard = await pending.popleft()
            segments.extend(heard)
            if say:
                await say(heard)

    seconds = await asyncio.to_thread(measure, file)
    allowance.add(allowed := max(1, seconds / _SECONDS_PER_DEADLINE))
    windows = voice.windows(samples(file, RATE, ended, clock), clock, listener.seconds)
    try:
        with call.hold(min(_READING_BYTES, round(seconds * RATE * 8))):
            ahead, started = await asyncio.to_thread(_next, windows, 2), 0
            if sum(len(listener.parts(window)) for window in ahead) > 1:
                await listener.prepare(ahead[0])
            while ahead:
                for part in listener.parts(ahead.pop(0)):
                    # Sparse speech makes more parts than its length suggests.
                    allowance.add((started := started + 1) > allowed)
                    await collect(most - 1)
                    pending.append(asyncio.create_task(_hear(call, listener, part)))
                ahead = ahead or await asyncio.to_thread(_next, windows, 1)
        await collect(0)
    finally:
        # Cancelling does not stop a thread, and every route shares these few.
        ended.set()
        while pending:
            abandon(pending.pop())
    return Transcript.of(segments, listener.language, clock.duration)


def abandon(task: asyncio.Task[object]) -> None:
    """Its error, if it has one, is of no interest, and must not keep its recording alive."""
    task.cancel()
    task.add_done_callback(_forget_error)


def _forget_error(task: asyncio.Task[object]) -> None:
    try:
        task.result()
    except BaseException as error:
        forget_frames(error)


def _next(windows: Iterator[SpeechWindow], count: int) -> list[SpeechWindow]:
    return list(islice(windows, count))


async def _hear(call: Call, listener: Listener, part: SpeechWindow) -> list[Segment]:
    with call.hold(part.samples.nbytes):
        return await listener.hear(part)
