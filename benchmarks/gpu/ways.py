"""What `run()`, IO binding, CUDA graphs and overlap each take for a batch, copies included."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from benchmarks.gpu.subjects import Effort, Models
from ortserve.workers.expected import expected_shapes
from ortserve.workers.faults import LoadError
from ortserve.workers.forms.agreement import relative_error
from ortserve.workers.ipc.arena import Arena, aligned
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.samples import make_inputs, make_shapes
from ortserve.workers.ipc.tensors import DTYPES, Array, Tensors
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.process.loading import load
from ortserve.workers.runner import BatchItem, Device, OutputLayout, Runner, Running
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu.bound import BoundRunner
from ortserve.workers.runners.gpu.opening import Opener
from ortserve.workers.runners.gpu.shapes import Unbindable

ROWS_PER_REQUEST = 8
IMAGE_SHAPES = [(1, None), (8, None), (32, None), (128, None)]
TEXT_SHAPES = [(1, 16), (8, 32), (32, 32), (256, 32), (64, 128)]
WAYS = ("run()", "binding", "graphs", "overlapped")


class Slots:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._end = 0

    def copy(self, array: Array) -> Array:
        placed: Array = np.ndarray(array.shape, array.dtype, self._arena.memory, self._end)
        placed[...] = array
        self._end += aligned(array.nbytes)
        return placed


@dataclass
class Request(BatchItem):
    """Its inputs and outputs lie in an arena, as they do in a worker."""

    slots: Slots | None = None
    room: Tensors = field(default_factory=dict)

    def reserve(self, layout: OutputLayout) -> Tensors:
        assert self.slots
        if not self.room:
            self.room = {n: self.slots.copy(np.zeros(s, DTYPES[kind])) for n, kind, s in layout}
        self.outputs = self.room
        return self.room


def compare(models: Models, device: Device, effort: Effort) -> None:
    print("\nMilliseconds a batch")
    for path, shapes in ((models.resnet, IMAGE_SHAPES), (models.pooled, TEXT_SHAPES)):
        for precision in effort.precisions:
            image = 3, models.side, models.side
            load_spec = LoadSpec(
                name=path.parent.name, path=str(path), precision=precision, image_shape=image
            )
            if device.kind == "cpu":
                sweep(replace(load_spec, forms="all"), device, shapes[:2], seconds=0)
            else:
                sweep(load_spec, device, shapes, seconds=0.25)


def sweep(
    load_spec: LoadSpec, device: Device, shapes: Sequence[tuple[int, int | None]], seconds: float
) -> None:
    started = time.perf_counter()
    served, traits, _ = load(load_spec, None, device)
    served.close()
    print(
        f"\n{load_spec.name}, {load_spec.precision}: loads in {time.perf_counter() - started:.1f} s"
    )
    for line in traits.report:
        print(f"  {line.question} {line.answer} ({line.reason})")
    for expected_row in expected_shapes(traits, load_spec)[:1]:
        traits = replace(traits, example_shapes=expected_row)
    runners = open_runners(load_spec, traits, device, shapes)
    print("".join(f"{title:>12}" for title in ("shape", *WAYS, "best rows/s", "error")))
    for rows, length in shapes:
        slots = Slots(device.arenas[0])
        batches = [make_batch(traits, rows, length, slots) for _ in range(2)]
        times, error = {}, 0.0
        for way, runner in runners.items():
            times[way] = time_batches(runner, batches, way == "overlapped", seconds)
            answers = [{k: v.copy() for k, v in item.outputs.items()} for item in batches[0]]
            if way == "run()":
                expected = answers
            error = max(error, *map(relative_error, answers, expected))
        cells = [f"{times[way] * 1e3:.3f}" if way in times else "-" for way in WAYS]
        cells += [f"{rows / min(times.values()):.0f}", f"{error:.0e}"]
        print("".join(f"{c:>12}" for c in (f"{rows} x {length}" if length else rows, *cells)))
    for runner in set(runners.values()):
        runner.close()


def open_runners(
    load_spec: LoadSpec,
    traits: ModelTraits,
    device: Device,
    shapes: Sequence[tuple[int, int | None]],
) -> dict[str, Runner]:
    def prepare(runner: BoundRunner) -> None:
        for rows, length in shapes:
            row = runner.shapes.row_shape(make_shapes(traits, 1, length))
            runner.add(row, rows, budget=1 << 40)

    opener = Opener(load_spec.path, load_spec, traits, device, gpu.card_of(device))
    runners: dict[str, Runner] = {"run()": opener.unbound()}
    for way, graphs in (("binding", False), ("graphs", True)):
        try:
            runners[way] = runners["overlapped"] = opener.bound(prepare, graphs)
        except (Unbindable, LoadError) as error:
            print(f"  No {way}: {error}")
    return runners


def make_batch(traits: ModelTraits, rows: int, length: int | None, slots: Slots) -> list[Request]:
    rng = np.random.default_rng()
    wanted = [spec.name for spec in traits.outputs]
    batch = []
    for first in range(0, rows, ROWS_PER_REQUEST):
        inputs = make_inputs(traits, min(ROWS_PER_REQUEST, rows - first), length, rng)
        placed = {name: slots.copy(array) for name, array in inputs.items()}
        batch.append(Request(placed, wanted, slots=slots))
    return batch


def time_batches(
    runner: Runner, batches: list[list[Request]], overlap: bool, seconds: float
) -> float:
    """The mean over at least `seconds`, after a turn that pays for whatever is done only once."""
    for duration in (0, seconds):
        earlier: Running | None = None
        count, start = 0, time.perf_counter()
        while count < len(batches) or time.perf_counter() - start < duration:
            running = runner.start(batches[count % len(batches)])
            due, earlier = (earlier, running) if overlap else (running, None)
            if due:
                due.finish()
            count += 1
        if earlier:
            earlier.finish()
    return (time.perf_counter() - start) / count
