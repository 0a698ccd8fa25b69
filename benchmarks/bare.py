"""ONNX Runtime with no server around it: one single-threaded session on each core given."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.workloads import open_session


def _batches(feeds, size):
    """Rows of like length together, padded: the best that a caller with all of them can do."""
    ordered = sorted(feeds, key=lambda feed: next(iter(feed.values())).size)
    for start in range(0, len(ordered), size):
        group = ordered[start : start + size]
        yield {name: _stack([feed[name] for feed in group]) for name in group[0]}


def _stack(arrays):
    longest = arrays[-1].shape
    pads = (
        [(0, 0)] + [(0, a - b) for a, b in zip(longest[1:], x.shape[1:], strict=True)]
        for x in arrays
    )
    return np.concatenate([np.pad(array, pad) for array, pad in zip(arrays, pads, strict=True)])


class Bare:
    def __init__(self, workload, cores):
        self._feeds = workload.feeds
        self._sessions = {core: open_session(workload.path) for core in cores}

    def rate(self, size, seconds):
        return self.measure(size, seconds)[0]

    def measure(self, size, seconds):
        """Requests a second and CPU seconds a request, over whole passes in batches of `size`."""
        batches = list(_batches(self._feeds, size))

        def run(core):
            os.sched_setaffinity(0, [core])
            session = self._sessions[core]
            session.run(None, batches[-1])
            started, cpu, passes = time.perf_counter(), time.thread_time(), 0
            while time.perf_counter() - started < seconds:
                for batch in batches:
                    session.run(None, batch)
                passes += 1
            count = passes * len(self._feeds)
            return count / (time.perf_counter() - started), (time.thread_time() - cpu) / count

        # A run releases the GIL, so threads serve as well as processes.
        with ThreadPoolExecutor(len(self._sessions)) as pool:
            rates, cpus = zip(*pool.map(run, self._sessions), strict=True)
        return sum(rates), sum(cpus) / len(cpus)

    def best_size(self):
        sizes = [size for size in (1, 2, 4, 8, 16, 64) if size <= len(self._feeds)]
        return max(sizes, key=lambda size: self.rate(size, 0.3))
