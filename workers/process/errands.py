"""What `export`, `bench` and `doctor` need of a session, with no server around it.

Each errand yields its answers, and waits for a word before it goes on to the next.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from time import monotonic

import numpy as np

from ortserve.workers.faults import DeviceError, LoadError, plain_words
from ortserve.workers.ipc.errands import ErrandFailed
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import Device, run
from ortserve.workers.runners import gpu

# Batches stop growing once one takes this long.
_LONGEST_BATCH_SECONDS = 0.5
_TRIAL_SECONDS = 0.15


def outputs(
    load_spec: LoadSpec, threads: int, runs: list[tuple[list[str], Tensors]]
) -> Iterator[list[list[Array]]]:
    from ortserve.workers.sessions import open_session
    from ortserve.workers.study.model_file import served_path

    path = served_path(load_spec, has_maps=False)
    session = open_session(path, load_spec, Device("cpu", threads))
    yield [session.run(names, feed) for names, feed in runs]


def last_logits(load_spec: LoadSpec, tokens: Array) -> Iterator[tuple[int, Array]]:
    """The context that will be served, and the logits after as many of the tokens as fit it."""
    from ortserve.workers.runners.generation.text import open_generator

    generator, traits, _ = open_generator(load_spec, None, Device("cpu", 1))
    decoder, tokens = generator.decoder, tokens[: traits.context]
    decoder.open(0, generator.encode(tokens) if generator.encode else None)
    decoder.feed(0, tokens.tolist(), 0)
    yield traits.context, np.array(decoder.logits(1)[0])


def prove_cuda() -> Iterator[None]:
    gpu.prepare()
    yield


def tensorrt_version() -> Iterator[int | None]:
    from ortserve.workers.runners.gpu import readiness, tensorrt

    readiness.missing_libraries()  # It loads CUDA's, which TensorRT's need.
    yield tensorrt.version()


def bare_rate(
    load_spec: LoadSpec,
    cuda: bool,
    cores: list[int],
    threads: int,
    request: Tensors,
    seconds: float,
) -> Iterator[float]:
    """Requests a second at the best batch size: in a short trial, and then for that long."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)
    from ortserve.workers.process import loading

    if cuda:
        gpu.prepare()
    runner, traits, _ = loading.load(load_spec, None, Device("cuda" if cuda else "cpu", threads))
    internal = {reduction.name for reduction in load_spec.reductions if reduction.internal}
    wanted = [spec.name for spec in traits.outputs if spec.name not in internal]

    def rate(copies: int, duration: float) -> float:
        stacked = request.keys() - traits.shared_inputs if copies > 1 else ()
        feed = request | {name: np.concatenate([request[name]] * copies) for name in stacked}
        run(runner, [feed], wanted)
        started, done = monotonic(), 0
        while monotonic() - started < duration:
            run(runner, [feed], wanted)
            done += copies
        return done / (monotonic() - started)

    copies = 1
    rates = {copies: rate(copies, _TRIAL_SECONDS)}
    rows, length = traits.measure({name: array.shape for name, array in request.items()})
    most = min(1024, traits.max_units // max(1, rows * length))
    while traits.independent_rows and copies * 2 <= most:
        if copies / rates[copies] > _LONGEST_BATCH_SECONDS / 2:
            break
        copies *= 2
        rates[copies] = rate(copies, _TRIAL_SECONDS)
    yield max(rates.values())
    yield rate(max(rates, key=rates.__getitem__), seconds)


def main(pipe: Connection) -> None:
    name, arguments = pipe.recv()
    try:
        for answer in globals()[name](*arguments):
            pipe.send(answer)
            pipe.recv()
    except Exception as error:  # ONNX Runtime's errors have no common base.
        is_ours = isinstance(error, LoadError | DeviceError)
        pipe.send(ErrandFailed(str(error) if is_ours else plain_words(error)))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, KeyboardInterrupt):
        main(Connection(int(sys.argv[1])))
