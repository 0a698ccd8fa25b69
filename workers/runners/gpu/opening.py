"""Opens a model on a GPU in the fastest way that proves right.

In order: a CUDA graph for each bucket, IO binding alone, and `run()`. Where `run()` itself
disagrees with the CPU, all three are tried again in the plain form, and then without TF32.
The last resort is the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from msgspec.structs import replace

from ortserve.workers.dropped import drop
from ortserve.workers.faults import DeviceError, LoadError, classify, plain_words
from ortserve.workers.forms import rewrites
from ortserve.workers.forms.graph import file_of
from ortserve.workers.forms.rewrites import graphs, host_values, mask_lengths
from ortserve.workers.forms.table import PLAIN, Form, tolerance
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.logs import log
from ortserve.workers.ipc.traits import Finding, ModelTraits
from ortserve.workers.ipc.weights import stamp
from ortserve.workers.meanwhile import aside
from ortserve.workers.runner import Device, Runner
from ortserve.workers.runners.gpu import forms
from ortserve.workers.runners.gpu.bound import BoundRunner, path_name
from ortserve.workers.runners.gpu.capture import Capturer
from ortserve.workers.runners.gpu.card import Card
from ortserve.workers.runners.gpu.checks import FailedCheck, Tolerances
from ortserve.workers.runners.gpu.late_form import LateForm
from ortserve.workers.runners.gpu.reference import Reference
from ortserve.workers.runners.gpu.shapes import Shapes, Unbindable
from ortserve.workers.runners.gpu.unbound import UnboundRunner
from ortserve.workers.runners.gpu.warm_up import warm_up
from ortserve.workers.sessions import open_session, run_options
from ortserve.workers.study.model_file import graphs_within, read_model

QUESTION = "How do batches reach the device?"

# A replay would repeat the random numbers, or the shapes, of the run that it recorded.
_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Multinomial", "Bernoulli"),
}
_UNREPEATABLE = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
# Some kernels add up in no fixed order, and those for lengths or a fused bias in another.
_FINE, _COARSE = 1e-3, 1e-2
# A model that sorts or selects can turn rounding into a large error, but hardly into this.
_BEYOND_ROUNDING = 0.5
_HALVES = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
# Whether with CUDA graphs.
_WAYS = True, False

# Gives a bound runner its first buckets, or raises Unbindable.
_Prepare: TypeAlias = Callable[[BoundRunner], object]
_Opened: TypeAlias = tuple[BoundRunner | UnboundRunner, Finding]


@dataclass(frozen=True)
class _GraphFacts:
    operators: set[str]
    # Inputs whose values reach no output.
    unread: set[str]
    has_host_values: bool
    # It computes in 16 bits or fewer, which each device rounds in its own way.
    coarse: bool

    @property
    def convolves(self) -> bool:
        return any("Conv" in operator for operator in self.operators)


class Opener:
    """One form of one model."""

    def __init__(
        self, path: str, load_spec: LoadSpec, traits: ModelTraits, device: Device, card: Card
    ) -> None:
        self._load_spec, self._traits, self._device, self._card = load_spec, traits, device, card
        self._path, self._file = path, aside(partial(file_of, path, load_spec, traits))
        self._graph = aside(partial(_read_graph, self._file, stamp(Path(self._file))))

    def best(self, prepare: _Prepare, ways: tuple[bool, ...] = _WAYS) -> _Opened:
        """In a plainer form, if this one turns out to be wrong."""
        try:
            return self.in_its_form(prepare, ways)
        except FailedCheck as failure:
            reason, error = str(failure), failure.error
        return self._leave_form(prepare, reason, error)

    def in_its_form(self, prepare: _Prepare, ways: tuple[bool, ...] = _WAYS) -> _Opened:
        """Raises FailedCheck where the form is to blame."""
        reasons = [] if self._load_spec.binding else ["model.yaml says so"]
        for with_graphs in ways * self._load_spec.binding:
            try:
                runner = self.bound(prepare, with_graphs)
            except (Unbindable, LoadError) as error:
                self._note(error, path_name(with_graphs))
                reasons.append(str(error))
                continue
            count = len(runner.table)
            way = "a CUDA graph each" if with_graphs else "without CUDA graphs"
            answer = f"by IO binding, in {count} shape bucket{'s' * (count > 1)}, {way}"
            agreed = "each agrees with the source graph on the CPU; shapes that recur get more"
            return runner, Finding(QUESTION, answer, reasons[0] if reasons else agreed)
        return self.unbound(), Finding(QUESTION, "through run()", "".join(reasons[-1:]))

    def unbound(self) -> UnboundRunner:
        session, options = self._open(self._file, {}), run_options(self._load_spec)
        return UnboundRunner(session, self._traits, options, self._graph.convolves)

    def bound(self, prepare: _Prepare, with_graphs: bool) -> BoundRunner:
        """Raises Unbindable or LoadError."""
        load_spec, shapes = self._load_spec, Shapes(self._traits)
        self._check_graph(with_graphs)
        file, options = self._file, self._card.api.provider_options(with_graphs)
        if self._graph.has_host_values and "tensorrt" not in self._traits.form:
            file = aside(partial(_without_host_copies, file))
        session = self._open(file, options)
        self._check_places(session)
        parts = session.get_provider_graph_assignment_info()
        operators = {node.op_type for part in parts for node in part.get_nodes()}
        if with_graphs and (found := sorted(operators & _UNREPEATABLE)):
            raise Unbindable(f"its {found[0]} node cannot be replayed")
        del parts
        overridable = {each.name for each in session.get_overridable_initializers()}
        try:
            shapes.takes_lengths = mask_lengths.INPUT in overridable
            runner = self._prepared(session, shapes, prepare, with_graphs)
        except Unbindable as error:
            if not shapes.takes_lengths:
                raise
            self._note(error, path_name(with_graphs, by_length=True))
            log.info("%s: attention gets whole masks: %s", self._load_spec.name, error)
            # Its graphs belong to the session, and their ids cannot be used again.
            shapes.takes_lengths, session = False, None
            runner = self._prepared(self._open(file, options), shapes, prepare, with_graphs)
        tries_forms = load_spec.forms != "none" and self._device.kind == "cuda"
        # Its second session would take memory that nothing counts.
        tries_forms = tries_forms and not self._device.model_memory
        if with_graphs and tries_forms and "Conv" in self._graph.operators:
            fused_bias = partial(self._open, file, options | {"fuse_conv_bias": "1"})
            runner.late_form = LateForm(load_spec.name, fused_bias, runner.capturer, self._card)
        return runner

    def _prepared(
        self,
        session: Any,
        shapes: Shapes,
        prepare: _Prepare,
        with_graphs: bool,
    ) -> BoundRunner:
        load_spec, card = self._load_spec, self._card
        reference = Reference(self._path, load_spec, shapes, self._device)
        capturer = Capturer(shapes, card.pages, with_graphs, reference, self._tolerances())
        convolves, plainer = self._graph.convolves, partial(self._reopen, with_graphs)
        runner = BoundRunner(load_spec.name, session, shapes, capturer, card, convolves, plainer)
        if self._device.model_memory:
            runner.most_bytes = self._device.model_memory // 2
        try:
            prepare(runner)
        except DeviceError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base.
            try:
                runner.close()
            except RuntimeError as lasting:
                raise DeviceError(classify(lasting)[1]) from error
            if isinstance(error, FailedCheck):
                raise
            raise Unbindable(plain_words(error)) from error
        return runner

    def _tolerances(self) -> Tolerances:
        form = Form.named(self._traits.form)
        if self._graph.coarse and form.precision == "fp32":
            form = Form(precision="fp16")
        of_run = _FINE if form.precision == "fp32" else _COARSE
        return Tolerances(tolerance(form, self._load_spec, self._device), of_run)

    def _note(self, error: Exception, path: str) -> None:
        """Before the next way is tried. A way that merely does not suit the model is no news."""
        if isinstance(error, FailedCheck):
            if error.blame == "form":
                raise error
            drop(self._load_spec.name, path, str(error))

    def _reopen(self, had_graphs: bool, failure: FailedCheck) -> Runner:
        """After readiness, so with requests waiting."""
        prepare = partial(warm_up, load_spec=self._load_spec, hurried=True)
        if failure.blame == "form":
            return self._leave_form(prepare, str(failure), failure.error)[0]
        self._note(failure, path_name(had_graphs))
        return self.best(prepare, (False,) if had_graphs else ())[0]

    def _leave_form(self, prepare: _Prepare, reason: str, error: float) -> _Opened:
        load_spec, traits = self._load_spec, replace(self._traits, form=PLAIN.name)
        if traits != self._traits:
            drop(load_spec.name, f"the form {self._traits.form}", reason)
        elif load_spec.tf32 and self._device.kind == "cuda":
            drop(load_spec.name, "TF32", reason)
            load_spec = replace(load_spec, tf32=False)
        elif error < _BEYOND_ROUNDING:
            drop(load_spec.name, path_name(graphs=False), reason)
            return self.unbound(), Finding(QUESTION, "through run()", reason)
        else:
            drop(load_spec.name, "the GPU", reason)
            session = open_session(self._path, load_spec, Device("cpu", self._device.threads))
            runner = UnboundRunner(session, traits, None, convolves=False)
            return runner, Finding(QUESTION, "on the CPU instead", reason)
        return Opener(self._path, load_spec, traits, self._device, self._card).best(prepare)

    def _open(self, file: str, options: dict[str, str]) -> Any:
        return forms.open_file(file, self._load_spec, self._traits, self._device, options)

    def _check_graph(self, with_graphs: bool) -> None:
        traits = self._traits
        if run_options(self._load_spec) is not None:
            raise Unbindable("its parameters ask for memory to be given back after each run")
        if found := sorted(self._graph.operators & _RANDOM):
            raise Unbindable(f"its {found[0]} node gives answers that cannot be checked")
        if with_graphs and "tensorrt" in traits.form:
            raise Unbindable("TensorRT keeps only one graph for a session")
        # Where a graph can be captured, no shape follows the data.
        for spec in () if with_graphs else traits.outputs:
            if spec.name not in traits.output_shapes:
                raise Unbindable(
                    f"the shape of output {spec.name!r} does not follow from the inputs'"
                )

    def _check_places(self, session: Any) -> None:
        """An input for the CPU would be copied once, when bound, and never be seen to change."""
        if self._device.kind == "cpu":
            return
        inputs = zip(session.get_inputs(), session.get_input_memory_infos(), strict=False)
        outputs = zip(session.get_outputs(), session.get_output_memory_infos(), strict=False)
        for tensor, place in (*inputs, *outputs):
            on_host = place is not None and place.name in ("Cpu", "CudaPinned")
            if on_host and tensor.name not in self._graph.unread:
                raise Unbindable(f"ONNX Runtime keeps {tensor.name!r} on the CPU")


def for_card(traits: ModelTraits, card: Card) -> ModelTraits:
    """The study allows a batch 4 GiB, which is an eighth of a large card."""
    share = min(1.0, card.api.memory()[1] / (32 << 30))
    return replace(traits, max_units=max(1, int(traits.max_units * share)))


def _without_host_copies(file: str) -> str:
    try:
        return rewrites.without_host_copies(file)
    except OSError as error:
        raise Unbindable(f"its rewritten copy cannot be made: {error}") from error


@lru_cache(maxsize=4096)
def _read_graph(file: str, version: tuple[int, ...]) -> _GraphFacts:
    """Remembered, because a model that was evicted should come back quickly."""
    model = read_model(file)
    graph, sources = model.graph, graphs.value_sources(model.graph)
    nodes = [node for each in graphs_within(graph) for node in each.node]
    nodes += [node for function in model.functions for node in function.node]
    read = {name for value in graph.output for name in sources.get(value.name, ())}
    unread = {value.name for value in graph.input} - read
    operators = {node.op_type for node in nodes}
    types = {tensor.data_type for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    coarse = not types.isdisjoint(_HALVES) or any("Quantize" in name for name in operators)
    return _GraphFacts(operators, unread, host_values.has_host_values(model), coarse)
