"""What the model does with no server around it, on the devices and cores that the workers get."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier
from time import monotonic

import numpy as np

from ortserve.app.machine.placement import Seat
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Tensors

# Batches stop growing once one takes this long.
LONGEST_BATCH_SECONDS = 0.5
TRIAL_SECONDS = 0.15


def bare_rate(load_spec: LoadSpec, seats: list[Seat], request: Tensors, seconds: float) -> float:
    """Requests a second, at the best batch size, with all seats running at once."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(seats), context) as pool:
        together = manager.Barrier(len(seats))
        runs = [pool.submit(_run, load_spec, seat, request, seconds, together) for seat in seats]
        return sum(run.result() for run in runs)


def _run(
    load_spec: LoadSpec, seat: Seat, request: Tensors, seconds: float, together: Barrier
) -> float:
    os.environ.update(seat.environment)
    if sys.platform == "linux":
        os.sched_setaffinity(0, seat.cores)
    from ortserve.workers.process import loading
    from ortserve.workers.runner import Device, run
    from ortserve.workers.runners import gpu

    try:
        if seat.device != "cpu":
            gpu.prepare()
        device = Device("cpu" if seat.device == "cpu" else "cuda", seat.threads)
        runner, traits, _ = loading.load(load_spec, None, device)
        internal = {reduction.name for reduction in load_spec.reductions if reduction.internal}
        wanted = [spec.name for spec in traits.outputs if spec.name not in internal]

        def rate(copies: int, duration: float) -> float:
            feed = {
                name: array
                if copies == 1 or name in traits.shared_inputs
                else np.concatenate([array] * copies)
                for name, array in request.items()
            }
            run(runner, [feed], wanted)
            started, done = monotonic(), 0
            while monotonic() - started < duration:
                run(runner, [feed], wanted)
                done += copies
            return done / (monotonic() - started)

        copies = 1
        rates = {copies: rate(copies, TRIAL_SECONDS)}
        rows, length = traits.measure({name: array.shape for name, array in request.items()})
        most = min(1024, traits.max_units // max(1, rows * length))
        while traits.independent_rows and copies * 2 <= most:
            if copies / rates[copies] > LONGEST_BATCH_SECONDS / 2:
                break
            copies *= 2
            rates[copies] = rate(copies, TRIAL_SECONDS)
    except BaseException:
        together.abort()
        raise
    together.wait()
    return rate(max(rates, key=rates.__getitem__), seconds)
