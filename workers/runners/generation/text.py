"""A language model: its sequences go to a generator, and its tensors to the export as it is."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ortserve.workers.ipc.load_spec import LanguageModel, LoadSpec
from ortserve.workers.ipc.sequence import COUNT, Sampling, SequenceTensors
from ortserve.workers.ipc.traits import Finding, GenerationTraits
from ortserve.workers.runner import BatchItem, Device, Runner, Running
from ortserve.workers.runners.generation.choice import BANNED, Rule, Vocabulary
from ortserve.workers.runners.generation.encoder import Encoder
from ortserve.workers.runners.generation.generator import Feed, Generator, Script
from ortserve.workers.runners.generation.loading import DecoderSpec, open_decoder


class TextRunner:
    depth = 1
    buckets: Sequence[tuple[int, int]] = ()

    def __init__(self, generator: Generator, open_plain: Callable[[], Runner]) -> None:
        self.generator = generator
        # Few ask for tensors, and the export's session holds the weights a second time.
        self._open_plain = open_plain
        self._plain: Runner | None = None

    def start(self, items: Sequence[BatchItem]) -> Running | None:
        self._plain = self._plain or self._open_plain()
        return self._plain.start(items)

    def close(self) -> None:
        self.generator.close()
        if self._plain:
            self._plain.close()


def open_generator(
    load_spec: LoadSpec, known: GenerationTraits | None, device: Device
) -> tuple[Generator, GenerationTraits, list[Finding]]:
    model, bans = load_spec.language_model, None
    assert model
    if model.banned:
        bans = np.zeros((1, model.vocabulary), np.float32)
        bans[0, model.banned] = BANNED
    source = (model.context, model.source_width) if model.source_width else None
    path = load_spec.companions.get("decoder", load_spec.path)
    spec = DecoderSpec(path, Vocabulary(model.vocabulary, bans), model.context, source)
    encoder = Encoder(load_spec.path, load_spec, device) if source else None
    decoder, traits, report = open_decoder(spec, load_spec, known, device)
    return Generator(decoder, encoder, partial(_script, model)), traits, report


def _script(model: LanguageModel, tensors: SequenceTensors, sampling: Sampling) -> Script:
    rule, count = Rule(sampling.temperature, sampling.top_p), int(tensors.state[COUNT])
    unfed = [*tensors.prompt.tolist(), *tensors.tokens[:count].tolist()]
    while count < len(tensors.tokens) and not (count and unfed[-1] in model.ends):
        unfed = [(yield Feed(unfed, rule)).token]
        tensors.tokens[count] = unfed[0]
        tensors.state[COUNT] = count = count + 1
