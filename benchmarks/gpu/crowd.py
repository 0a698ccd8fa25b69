"""A closed loop from several processes, since one cannot keep a GPU busy."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import sleep

import uvloop

from ortserve.app.bench.generator import LoadPattern


class Crowd:
    def __init__(self):
        cores = sorted(os.sched_getaffinity(0))
        self._size = max(1, len(cores) // 4)
        # A GPU's worker takes the first cores.
        self._pool = ProcessPoolExecutor(
            self._size, get_context("spawn"), os.sched_setaffinity, (0, cores[len(cores) // 4 :])
        )
        list(self._pool.map(_wake, range(self._size)))

    def start(self, url, requests, connections, seconds):
        """Returns a function that waits for the end, and gives the answers a second.

        Only the time after the first quarter counts, and none in which a process was not sending.
        """
        share = max(1, connections // self._size)
        runs = [self._pool.submit(_run, url, requests, share, seconds) for _ in range(self._size)]

        def rate():
            starts, finishes, limits = zip(*(run.result() for run in runs), strict=True)
            if any(limits):
                print("The load generator was the limit in one of the next line's turns.")
            start, end = max(starts) + seconds / 4, min(starts) + seconds
            if end <= start:
                raise RuntimeError("the load generators did not run at the same time")
            return sum(start <= time < end for own in finishes for time in own) / (end - start)

        return rate

    def close(self):
        self._pool.shutdown()


def _wake(_):
    """Long enough that every process gets one call, and so has its imports behind it."""
    sleep(0.5)


def _run(url, requests, connections, seconds):
    measured = uvloop.run(LoadPattern(url, requests).closed_loop(connections, seconds))
    if len(measured.answers) != measured.statuses.total():
        raise RuntimeError(f"requests failed: {measured.statuses}")
    started = min(due for _, due, _ in measured.answers)
    finishes = [due + took for _, due, took in measured.answers]
    return started, finishes, measured.generator_is_the_limit()
