"""A language model: its sequences go to a generator, and its tensors to the export as it is."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from resource import RLIM_INFINITY, RLIMIT_AS, getrlimit

import numpy as np

from ortserve.workers.faults import LoadError
from ortserve.workers.forms import prose
from ortserve.workers.ipc.grammars import Grammars
from ortserve.workers.ipc.load_spec import TEXTS, LanguageModel, LoadSpec
from ortserve.workers.ipc.sequence import (
    COUNT,
    FAULT,
    GRAMMAR_TOO_COMPLEX,
    Sampling,
    SequenceTensors,
)
from ortserve.workers.ipc.traits import Finding, GenerationTraits
from ortserve.workers.runner import BatchItem, Device, Runner, Running
from ortserve.workers.runners import gpu
from ortserve.workers.runners.generation.generator import Feed, Generator, Script
from ortserve.workers.runners.generation.loading import open_decoder
from ortserve.workers.runners.generation.processors import LogitsProcessors
from ortserve.workers.runners.generation.sampler_graph import BANNED, SamplingRule, TokenTable
from ortserve.workers.runners.generation.spec import DecoderSpec, EncoderSpec, TrialSequence

_LONGEST_EXAMPLE = 64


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
    encoder = None
    if model.source_width:
        encoder = EncoderSpec(load_spec.path, model.context, model.source_width)
    path = load_spec.companions.get("decoder", load_spec.path)
    table, examples = (
        TokenTable(model.vocabulary, bans),
        partial(_examples, model, load_spec.samples),
    )
    # A CPU's rows take addresses for the whole context, and memory only as they are written.
    grows = not gpu.binds(device) and getrlimit(RLIMIT_AS)[0] == RLIM_INFINITY
    context, share = model.context if grows else model.usual_context, model.usual_context
    spec = DecoderSpec(path, table, context, examples, model.rules.ends, encoder, share)
    decoder, traits, report = open_decoder(spec, load_spec, known, device)
    grammars = Grammars(Path(model.tokenizer).read_text("utf-8-sig", "replace"), model)
    script = partial(_script, model, decoder.vocabulary.size, grammars)
    return Generator(decoder, decoder.encoder, script), traits, report


def _examples(model: LanguageModel, samples: str | None) -> list[TrialSequence]:
    tokenizer = prose.open_tokenizer(model.tokenizer, min(model.context, _LONGEST_EXAMPLE))
    rows = list(zip(prose.TEXTS[::2], prose.TEXTS[1::2], strict=False))
    if samples:
        with np.load(samples) as file:
            own = file[TEXTS].tolist()
        # Each takes a row of the KV cache.
        rows = own[:: -(-len(own) // len(rows))]
    texts = [ids for row in rows if (ids := tokenizer.encode(" ".join(row)).ids)]
    if not texts:
        raise LoadError("its samples hold only empty texts")
    if model.source_width:
        return [TrialSequence(model.opening, np.array(ids, np.int64)) for ids in texts]
    return [TrialSequence(ids) for ids in texts]


def _script(
    model: LanguageModel,
    size: int,
    grammars: Grammars,
    tensors: SequenceTensors,
    sampling: Sampling,
) -> Script:
    state, tokens, given = tensors.state, tensors.tokens, sampling.given
    unfed = [*tensors.prompt.tolist(), *tokens[: int(state[COUNT])].tolist()]
    for count in range(int(state[COUNT]), given):
        choice = yield Feed(unfed, SamplingRule(scored=True, given=int(tokens[count])))
        tensors.log_probabilities[count] = choice.log_probability
        state[COUNT], unfed = count + 1, [choice.token]
    written: list[int] = tokens[given : int(state[COUNT])].tolist()
    processors = _processors(model, size, tensors, sampling)
    for token in written:
        processors.add(token)
    matcher = grammars.matcher(str(tensors.grammar.data, "utf-8")) if tensors.grammar.size else None
    if matcher:
        matcher.consume_tokens(written)
    top_k, min_p, scored = sampling.top_k, sampling.min_p, sampling.scored
    rule = SamplingRule(
        sampling.temperature, sampling.top_p, top_k=top_k, min_p=min_p, scored=scored
    )
    for count in range(int(state[COUNT]), len(tokens)):
        if count > given and unfed[-1] in model.rules.ends:
            return
        allowed = None
        if matcher:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
            if matcher.is_error():
                state[FAULT] = GRAMMAR_TOO_COMPLEX
                return
        choice = yield Feed(unfed, rule, edits=processors.edits(allowed))
        tokens[count], tensors.log_probabilities[count] = choice.token, choice.log_probability
        state[COUNT], unfed = count + 1, [choice.token]
        processors.add(choice.token)
        if matcher:
            matcher.consume_token(choice.token)


def _processors(
    model: LanguageModel, size: int, tensors: SequenceTensors, sampling: Sampling
) -> LogitsProcessors:
    return LogitsProcessors(
        size,
        sampling,
        model.rules,
        prompt=[*tensors.prompt.tolist(), *tensors.tokens[: sampling.given].tolist()],
        limit=len(tensors.tokens) - sampling.given,
        source=tensors.source.tolist(),
        logit_bias=[(int(token), bias) for token, bias in tensors.logit_bias.tolist()],
    )
