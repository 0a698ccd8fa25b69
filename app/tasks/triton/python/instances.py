"""Keeps each instance of a Python model fed, and replaces one that dies or hangs."""

import asyncio
import contextlib
import threading

from ortserve.app.errors import Unavailable, UserError
from ortserve.app.formats.entry import ServedModel
from ortserve.app.formats.stamps import check_unchanged
from ortserve.app.inference.client import Inference
from ortserve.app.tasks.triton.python.process import Process
from ortserve.app.tasks.triton.python.session import Session
from ortserve.app.tasks.triton.python.waiting import Waiting
from ortserve.workers.ipc.logs import log

# An `execute` that goes on for this long with nobody waiting for it is taken to hang.
HANG_SECONDS = 30.0
FINALIZE_SECONDS = 20.0
RETRY_SECONDS = 1.0


class Instances:
    def __init__(self, served: ServedModel, processes: list[Process]) -> None:
        self.waiting = Waiting(served)
        self._entry = served.entry
        self._processes = processes
        self._keepers: list[asyncio.Task[None]] = []
        # The instances whose last start failed.
        self._broken: set[int] = set()

    def attach(self, inference: Inference) -> None:
        """With the first request: until then there is neither a loop nor an arena."""
        if not self._keepers:
            seats = range(len(self._processes))
            self._keepers = [asyncio.create_task(self._keep(seat, inference)) for seat in seats]
        if len(self._broken) == len(self._processes):
            raise self._outage()

    def close_soon(self) -> None:
        """From any thread, where a load was dropped without having been closed."""
        if self._keepers and not (loop := self._keepers[0].get_loop()).is_closed():
            asyncio.run_coroutine_threadsafe(self.close(), loop)
        else:
            threading.Thread(target=self._end_processes, daemon=True).start()

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.to_thread(self._end_processes)

    def _end_processes(self) -> None:
        """A closed pipe tells each to run `finalize`."""
        for process in self._processes:
            process.connection.close()
        for process in self._processes:
            process.kill(FINALIZE_SECONDS)
            process.leases = None

    async def _keep(self, seat: int, inference: Inference) -> None:
        name = self._entry.name
        while True:
            process = self._processes[seat]
            if process.popen.poll() is None:
                session = Session(process, inference)
                await session.open()
                feeding = asyncio.create_task(self._feed(session, process))
                try:
                    await session.pipe.closed.wait()
                except asyncio.CancelledError:
                    # Its `finalize` may still use arrays that it kept.
                    process.leases = session.leases.held
                    raise
                finally:
                    feeding.cancel()
                    session.pipe.close()
                    session.fail_all(f"the process of model {name!r} ended during the request")
                await asyncio.to_thread(process.kill)
                session.leases.held.clear()
            log.error("%s: its process %s; starting another", name, process.kill())
            await self._restart(seat)

    async def _feed(self, session: Session, process: Process) -> None:
        while True:
            session.execute(await self.waiting.take_batch())
            unwanted = 0
            while not session.executed.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await session.executed.wait()
                unwanted = 0 if session.jobs else unwanted + 1
                if unwanted > HANG_SECONDS:
                    log.error("%s: execute hangs, long after its requests ended", process.name)
                    process.popen.kill()
                    return

    async def _restart(self, seat: int) -> None:
        def start() -> None:
            # Other code under the same load would let two instances disagree.
            check_unchanged(self._entry.name, self._entry.files.ingress)
            self._processes[seat] = Process(self._processes[seat].start)
            self._processes[seat].wait_until_initialized()

        pause = RETRY_SECONDS
        while True:
            try:
                await asyncio.to_thread(start)
            except (UserError, OSError) as error:
                log.error("%s cannot start again: %s", self._entry.name, error)
                self._broken.add(seat)
                if len(self._broken) == len(self._processes):
                    for job in self.waiting.take_all():
                        job.responses.put_nowait(self._outage())
                await asyncio.sleep(pause := min(2 * pause, 60))
            else:
                self._broken.discard(seat)
                return

    def _outage(self) -> Unavailable:
        return Unavailable(f"model {self._entry.name!r} cannot start again; the log has the cause")
