"""Brings a graph that answers in one run to the trial of forms."""

import contextlib
import time
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from ortserve.workers.forms import graph, trial
from ortserve.workers.forms.inputs import TrialInputs, trial_inputs
from ortserve.workers.forms.rewrites import attention_check
from ortserve.workers.forms.table import Form
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Tensors
from ortserve.workers.ipc.traits import ModelTraits
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import BatchItem, Device, Runner, run
from ortserve.workers.runners import gpu
from ortserve.workers.runners.gpu import forms, tensorrt
from ortserve.workers.runners.gpu.bound import BoundRunner
from ortserve.workers.runners.gpu.checks import FailedCheck
from ortserve.workers.runners.gpu.opening import Opener
from ortserve.workers.runners.gpu.shapes import Unbindable
from ortserve.workers.sessions import open_session


def choose(path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device) -> ModelTraits:
    """The traits with the form to serve, and with report lines that say why."""
    candidates = forms.candidates(path, load_spec, traits, device)
    if not candidates:
        return traits
    subject = _OneRun(path, load_spec, traits, device)
    form, line = trial.choose(path, candidates, subject, load_spec, device, forms.hardware(device))
    if "tensorrt" in form.rewrites:
        traits = replace(traits, max_units=min(traits.max_units, tensorrt.MOST_ROWS))
    if "fused" in form.rewrites:
        # Before fused attention, ONNX Runtime may fuse the lookups too, and lose negative indices.
        ranges = {name: (max(low, 0), high) for name, (low, high) in traits.index_ranges.items()}
        if mask := attention_check.mask_of(traits):
            # The operator only asks whether a mask is above 0, where an export computes with it.
            ranges[mask] = (0, 1)
        traits = replace(traits, index_ranges=ranges)
    return replace(traits, form=form.name, report=(*traits.report, line))


class _OneRun:
    predicts_tokens = False

    def __init__(self, path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device) -> None:
        self._path, self._load_spec, self._traits, self._device = path, load_spec, traits, device
        self._wanted = [spec.name for spec in traits.outputs]

    @cached_property
    def _given(self) -> TrialInputs:
        return trial_inputs(self._traits, self._load_spec, self._device)

    def inputs(self) -> str:
        return self._given.about

    def expected(self) -> list[Tensors]:
        cpu = Device("cpu", self._device.threads)
        source = PlainRunner(open_session(self._path, self._load_spec, cpu), self._traits)
        return self.answers(source)

    @contextlib.contextmanager
    def open(self, form: Form) -> Iterator[Runner]:
        """On a GPU, with one bucket: the timed batch's."""

        def prepare(runner: BoundRunner) -> None:
            if not (read := runner.shapes.read([BatchItem(self._given.timed, ())])):
                raise Unbindable("its example inputs fit no bucket")
            runner.add(read[0].row, read[0].rows, budget=0)

        load_spec, device = self._load_spec, self._device
        traits = replace(self._traits, form=form.name)
        graph.prove(graph.file_of(self._path, load_spec, traits), self._path, traits)
        if gpu.binds(device):
            opener = Opener(self._path, load_spec, traits, device, gpu.card_of(device))
            try:
                runner: Runner = opener.in_its_form(prepare)[0]
            except FailedCheck as failure:
                raise trial.FailedTrial(f"{trial.DIFFERS}: {failure}") from failure
        else:
            runner = PlainRunner(forms.open_form(self._path, load_spec, traits, device), traits)
        with contextlib.closing(runner):
            yield runner

    def answers(self, opened: Runner) -> list[Tensors]:
        return [run(opened, [feed], self._wanted)[0] for feed in self._given.judged]

    def seconds(self, opened: Runner) -> float:
        if isinstance(opened, BoundRunner):
            # In service its copies overlap other batches.
            return opened.capturer.compute_seconds(opened.table.all()[0])
        start = time.perf_counter()
        run(opened, [self._given.timed], self._wanted)
        return time.perf_counter() - start
