"""Says which batch is running, and stops it from another thread once nobody waits for it."""

import threading

from ortserve.workers.ipc import side_channel
from ortserve.workers.runner import Runner, Stoppable


class CurrentBatch:
    def __init__(self, descriptors: tuple[int, int]) -> None:
        self._begun = side_channel.begun(descriptors[0])
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self._stopped: Stoppable | None = None
        threading.Thread(target=self._listen, args=descriptors[1:], daemon=True).start()

    def begin(self, batch_id: int, runner: Runner) -> None:
        self._begun[0] = batch_id
        self._runner = runner

    def end(self) -> bool:
        """Whether it was told to stop."""
        with self._lock:
            stopped, self._runner, self._stopped = self._stopped, None, None
        if stopped:
            stopped.set_stopped(False)
        return stopped is not None

    def _listen(self, descriptor: int) -> None:
        for batch_id in side_channel.stops(descriptor):
            with self._lock:
                if isinstance(self._runner, Stoppable) and batch_id == self._begun[0]:
                    self._stopped = self._runner
                    self._stopped.set_stopped(True)
