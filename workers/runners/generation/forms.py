"""Makes the forms of a decoder and its encoder, and brings them to the trial."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ortserve.workers.faults import LoadError
from ortserve.workers.forms import rewrites
from ortserve.workers.forms.rewrites import graphs, int8
from ortserve.workers.forms.table import PLAIN, Form
from ortserve.workers.forms.trial import FailedTrial
from ortserve.workers.ipc.cache import cached
from ortserve.workers.ipc.load_spec import LoadSpec
from ortserve.workers.ipc.tensors import Array, Tensors
from ortserve.workers.runner import Device
from ortserve.workers.runners import gpu
from ortserve.workers.runners.generation import checks, step_graph
from ortserve.workers.runners.generation.decoder import Decoder
from ortserve.workers.runners.generation.encoder import Encoder, encoder_feed
from ortserve.workers.runners.generation.export import LOGITS
from ortserve.workers.runners.generation.memory import CpuMemory
from ortserve.workers.runners.generation.probe import export_feed
from ortserve.workers.runners.generation.spec import DecoderSpec, TrialSequence
from ortserve.workers.runners.generation.step_graph import LAYOUT, SOURCE_GRAPH, STEP, Options

# How many next tokens of each example are judged.
_JUDGED_STEPS = 24


class Way(NamedTuple):
    """How a decoder runs."""

    form: Form
    on_gpu: bool
    graphs: bool = False


class _Course(NamedTuple):
    """An example as the source graph goes on with it: `tokens[given:]` are fed step by step."""

    tokens: list[int]
    given: int
    source: Array | None


class DecoderForms:
    predicts_tokens = True

    def __init__(self, spec: DecoderSpec, load_spec: LoadSpec, device: Device) -> None:
        self._spec, self._load_spec, self._device = spec, load_spec, device
        self.on_gpu = gpu.binds(device)
        self._form_key = rewrites.REVISION, load_spec.samples

    def decoder(self, way: Way) -> Decoder:
        folder, encoder = self._folder(way.form, way.on_gpu), self._encoder_path(way.form)
        return self._opened(folder, encoder, way)

    def on_the_cpu(self) -> Decoder:
        """The plain form, whose steps have been held to the export's logits."""
        folder = self._folder(PLAIN, self.on_gpu)
        return self._opened(folder, self._encoder_path(PLAIN), Way(PLAIN, on_gpu=False))

    def _opened(self, folder: Path, encoder_path: str | None, way: Way) -> Decoder:
        load_spec, device = self._load_spec, self._device
        memory = gpu.card_of(device).api if way.on_gpu else CpuMemory()
        device = device if way.on_gpu else Device("cpu", device.threads)
        decoder = Decoder(folder, self._spec.vocabulary, load_spec, device, memory, way.graphs)
        decoder.encoder = Encoder(encoder_path, load_spec, device, memory) if encoder_path else None
        return decoder

    def _folder(self, form: Form, on_gpu: bool) -> Path:
        spec, encoder = self._spec, self._spec.encoder
        options = Options(
            context=spec.context,
            share=spec.share or spec.context,
            source_capacity=encoder.capacity if encoder else 0,
            whole_source=bool(encoder and encoder.whole),
            half=form.precision == "fp16",
            on_gpu=on_gpu,
        )

        def build(target: Path) -> None:
            if form.precision == "int8":
                self._write_int8(form, target.parent)
                return
            seen = step_graph.write_graphs(spec.path, spec.random_source(), options, target.parent)
            if form == PLAIN:
                checks.hold_to_export(target.parent, spec, seen)

        key = step_graph.REVISION, options, form.name, form != PLAIN and self._form_key
        try:
            return cached(spec.path, "step", key, build=build, name=STEP).parent
        except OSError as error:
            raise LoadError(f"its decoder's rewritten copy cannot be made: {error}") from error

    def _write_int8(self, form: Form, folder: Path) -> None:
        plain, seen = self._folder(PLAIN, on_gpu=False), self._seen_by_decoder
        shutil.copy(plain / LAYOUT, folder)
        # In blocks, the output layer takes a fifth off the divergence, and adds a sixth to a step
        # of 16 rows. Beside an encoder's work that costs little.
        finer = step_graph.LAST_STATES if form.grade or self._spec.encoder else ""
        for name in [STEP, SOURCE_GRAPH] if self._spec.encoder else [STEP]:
            (folder / name).parent.mkdir(exist_ok=True)
            _write_quantized(str(plain / name), seen, form, folder / name, finer, name == STEP)

    def _encoder_path(self, form: Form) -> str | None:
        if not (encoder := self._spec.encoder):
            return None
        if form.precision != "int8":
            halved = form.precision == "fp16" and encoder.halves
            return rewrites.halved(encoder.path) if halved else encoder.path

        def build(target: Path) -> None:
            _write_quantized(encoder.path, self._seen_by_encoder, form, target)

        return str(cached(encoder.path, "encoder", form.name, self._form_key, build=build))

    @cached_property
    def _seen_by_encoder(self) -> Tensors:
        assert self._spec.encoder
        model = graphs.load_whole(self._spec.encoder.path)
        names = [value.name for value in model.graph.input]
        sources = [each.source for each in self.examples if each.source is not None]
        return int8.observe(model, [encoder_feed(names, source) for source in sources])

    @cached_property
    def _seen_by_decoder(self) -> Tensors:
        """In the export, which gives every token's rows in one run."""
        model, head = step_graph.as_stepped(self._spec.path)
        feeds = [
            export_feed(model.graph.input, np.array([course.tokens]), encoded)
            for course, encoded in zip(self._courses[0], self._courses[2], strict=True)
        ]
        seen = int8.observe(model, feeds)
        return seen | ({step_graph.LAST_STATES: seen[head]} if head in seen else {})

    @cached_property
    def examples(self) -> Sequence[TrialSequence]:
        return self._spec.examples()

    @cached_property
    def _courses(self) -> tuple[list[_Course], list[Tensors], list[Array | None]]:
        """With the plain form's logits, and its encoder's outputs."""
        with contextlib.closing(self.on_the_cpu()) as decoder:
            room = decoder.layout.context
            courses = []
            for tokens, source in self.examples:
                kept = tokens[:room]
                # With a source, the tokens are only a prompt.
                given = len(kept) - 1 if source is not None else max(0, len(kept) - _JUDGED_STEPS)
                courses.append(_Course(kept, given, source))
            encoded = _open_all(decoder, courses)
            logits = _follow(decoder, courses, self._spec)
        return courses, logits, [each and each.numpy().copy() for each in encoded]

    def inputs(self) -> str:
        kind = "samples" if self._load_spec.samples else "examples"
        return f"the next tokens of {len(self.examples)} {kind}"

    def expected(self) -> list[Tensors]:
        return self._courses[1]

    @contextlib.contextmanager
    def open(self, form: Form) -> Iterator[Decoder]:
        if form.precision == "fp16" and not self.on_gpu:
            raise FailedTrial("a CPU does not compute in fp16")
        way = Way(form, self.on_gpu, self.on_gpu and self._load_spec.binding)
        with contextlib.closing(self.decoder(way)) as decoder:
            _open_all(decoder, self._courses[0])
            yield decoder

    def answers(self, opened: Decoder) -> list[Tensors]:
        return _follow(opened, self._courses[0])

    def seconds(self, opened: Decoder) -> float:
        """One sequence's encoding, and a step of all."""
        started, source = perf_counter(), self.examples[0].source
        if opened.encoder and source is not None:
            opened.encoder(source)
        checks.step(opened, [0] * opened.rows, [1] * opened.rows)
        return perf_counter() - started


def _write_quantized(
    path: str, seen: Tensors, form: Form, target: Path, finer: str = "", few_rows: bool = False
) -> None:
    model = graphs.load_whole(path)
    int8.quantize(model, seen, form.layer_error, finer, few_rows)
    graphs.save(model, target)


def _open_all(decoder: Decoder, courses: list[_Course]) -> list[checks.Encoded]:
    decoder.resize(len(courses))
    encoded = [checks.encoded(decoder, course.source) for course in courses]
    for row, course in enumerate(courses):
        decoder.open(row, encoded[row])
        if course.given:
            decoder.feed(row, course.tokens[: course.given], 0)
    return encoded


def _follow(
    decoder: Decoder, courses: list[_Course], extending: DecoderSpec | None = None
) -> list[Tensors]:
    """Each course's logits. Given the spec, courses grow by the likeliest tokens until they end."""
    found: list[list[Array]] = [[] for _ in courses]
    for step in range(_JUDGED_STEPS):
        # One that has ended takes its last step again.
        starts = [min(course.given + step, len(course.tokens) - 1) for course in courses]
        tokens = [course.tokens[start] for course, start in zip(courses, starts, strict=True)]
        chosen = checks.step(decoder, tokens, starts)
        for row, logits in enumerate(decoder.logits(len(courses))):
            course, position = courses[row], courses[row].given + step
            if position < len(course.tokens):
                found[row].append(logits)
            is_last = position + 1 == len(course.tokens) < decoder.layout.context
            if extending and is_last and chosen[row] not in extending.ends:
                course.tokens.append(chosen[row])
    return [{LOGITS: np.stack(each)} for each in found]
