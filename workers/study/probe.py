"""Runs a model on inputs of the study's own making, with a limit on how long it may take."""

import contextlib
import threading
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ortserve.workers.faults import LoadError, classify, raise_if_device_failed
from ortserve.workers.ipc.samples import make_inputs
from ortserve.workers.ipc.tensors import DTYPES, Array, Shape, Tensors
from ortserve.workers.ipc.traits import ModelTraits, TensorSpec
from ortserve.workers.plain import PlainRunner
from ortserve.workers.runner import run
from ortserve.workers.sessions import FATAL_ONLY

_PATIENCE_SECONDS = 60.0
_VALUE_DEPENDENT_PATIENCE_SECONDS = 2.0


class Rejected(Exception):
    """The model did not accept these inputs."""


class Overdue(Rejected):
    """The model was stopped, because it ran on these inputs for too long."""


@contextlib.contextmanager
def limited(traits: ModelTraits) -> Iterator[ort.RunOptions]:
    """Options for runs that are stopped if they take too long. Failures become Rejected."""
    may_never_end = traits.value_dependent and not traits.sampled
    seconds = _VALUE_DEPENDENT_PATIENCE_SECONDS if may_never_end else _PATIENCE_SECONDS
    options = ort.RunOptions()
    options.log_severity_level = FATAL_ONLY
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()
    try:
        yield options
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise_if_device_failed(error)
        if options.terminate:
            raise Overdue(f"it was still running after {seconds:.0f} s") from error
        raise Rejected(classify(error)[1]) from error
    finally:
        timer.cancel()


class Probe:
    """Runs batches as a worker would, and remembers the shapes that went in and came out."""

    def __init__(self, session: ort.InferenceSession, *, shapes_are_costly: bool = False) -> None:
        self._session = session
        # On a GPU, cuDNN takes up to a second to plan the convolutions of each new shape.
        self.shapes_are_costly = shapes_are_costly
        # Tensors that the session gives besides the model's outputs.
        self.watched: tuple[TensorSpec, ...] = ()
        self.seen: list[tuple[dict[str, Shape], dict[str, Shape]]] = []

    def with_session(self, session: ort.InferenceSession, watched: Sequence[TensorSpec]) -> "Probe":
        other = Probe(session, shapes_are_costly=self.shapes_are_costly)
        other.watched, other.seen = tuple(watched), self.seen
        return other

    def together(self, traits: ModelTraits, feeds: list[Tensors]) -> list[Tensors]:
        wanted = [spec.name for spec in (*traits.outputs, *self.watched)]
        with limited(traits) as options:
            return run(PlainRunner(self._session, traits, options), feeds, wanted)

    def alone(self, traits: ModelTraits, feed: Tensors) -> Tensors:
        [outputs] = self.together(traits, [feed])
        # A run for some of the outputs says nothing of the others' shapes.
        if not self.seen or self.seen[0][1].keys() <= outputs.keys():
            self.seen.append((shapes_of(feed), shapes_of(outputs)))
        return outputs


def example_of(traits: ModelTraits) -> Tensors:
    """The very inputs that the study ran, on whichever worker they are made again."""
    return make_inputs(traits, 1, None, np.random.default_rng(0))


def shapes_of(tensors: Tensors) -> dict[str, Shape]:
    return {name: array.shape for name, array in tensors.items()}


def take_rows(traits: ModelTraits, inputs: Tensors, rows: list[int]) -> Tensors:
    """A request made of those rows of another."""
    return {n: a if n in traits.shared_inputs else a[rows] for n, a in inputs.items()}


def read_sample(path: str, traits: ModelTraits) -> Tensors:
    """The operator's .npz file, as inputs of the model's own types."""
    name = Path(path).name
    try:
        with open(path, "rb") as content, np.lib.npyio.NpzFile(content) as file:
            arrays = dict(file)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise LoadError(f"the sample {name} cannot be read as an .npz file: {cause}") from error
    specs = {spec.name: spec for spec in traits.inputs}
    required = {spec.name for spec in traits.inputs if not spec.optional}
    if not required <= arrays.keys() <= specs.keys():
        raise LoadError(f"the sample {name} holds {list(arrays)}, and the inputs are {list(specs)}")
    return {key: _as_input(array, specs[key], name) for key, array in arrays.items()}


def _as_input(array: Array, spec: TensorSpec, file_name: str) -> Array:
    if (array.dtype.kind in "SU") != (spec.datatype == "BYTES") or array.shape[:1] == (0,):
        found = f"{array.dtype} of shape {list(array.shape)}"
        raise LoadError(f"in the sample {file_name}, {spec.name!r} is {found}, not {spec.datatype}")
    text = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    return text.astype(DTYPES[spec.datatype])
