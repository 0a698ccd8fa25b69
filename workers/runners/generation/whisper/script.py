"""The course of one window: its language, whether it holds speech, its text, and then its times."""

import enum

import numpy as np

from ortserve.workers.ipc.sequence import COUNT, LANGUAGE, NO_SPEECH, Sampling, SequenceTensors
from ortserve.workers.ipc.speech_model import DETECT, SpeechModel
from ortserve.workers.runners.generation.generator import Feed, Script
from ortserve.workers.runners.generation.processors import LogitsProcessors
from ortserve.workers.runners.generation.sampler_graph import BANNED, SamplingRule, TokenTable
from ortserve.workers.runners.generation.whisper.alignment import Aligner


class _Bans(enum.IntEnum):
    USUAL, ALL_BUT_LANGUAGES, TIMED, TEXT, ALL_BUT_TIMESTAMPS = range(5)


def choices(model: SpeechModel) -> TokenTable:
    bans = np.zeros((len(_Bans), model.vocabulary), np.float32)
    bans[:, model.suppressed] = BANNED
    bans[_Bans.ALL_BUT_LANGUAGES] = BANNED
    bans[_Bans.ALL_BUT_LANGUAGES, list(model.languages.values())] = 0
    bans[_Bans.TIMED :, model.no_timestamps] = BANNED
    bans[_Bans.TEXT, : model.end] = BANNED
    bans[_Bans.ALL_BUT_TIMESTAMPS, : model.first_timestamp] = BANNED
    return TokenTable(model.vocabulary, bans, model.first_timestamp, model.no_speech)


def script(
    model: SpeechModel, aligner: Aligner, tensors: SequenceTensors, sampling: Sampling
) -> Script:
    state, prompt = tensors.state, tensors.prompt.tolist()
    before, heard = [model.start_of_prompt, *prompt] if prompt else [], None
    if model.languages and state[LANGUAGE] == DETECT:
        # The language is read from the start token alone, so that no prompt sways it.
        heard = yield Feed([model.start], SamplingRule(bans=_Bans.ALL_BUT_LANGUAGES))
        state[LANGUAGE] = heard.token
    if prompt or not heard:
        heard = yield Feed([*before, model.start], SamplingRule(), afresh=True)
    state[NO_SPEECH] = heard.watched_probability
    told = model.instructions(int(state[LANGUAGE]), sampling)
    opening = [*before, model.start, *told]
    yield from _text(model, tensors, sampling, opening, told)
    if sampling.aligned_positions and (tokens := model.written(tensors)):
        ends = aligner.ends(tensors.source, opening, tokens, sampling.aligned_positions)
        tensors.times[: len(ends)] = ends


def _text(
    model: SpeechModel,
    tensors: SequenceTensors,
    sampling: Sampling,
    opening: list[int],
    unfed: list[int],
) -> Script:
    """All of the `opening` but its `unfed` end is in the cache."""
    written: list[int] = tensors.tokens[: int(tensors.state[COUNT])].tolist()
    limit = len(tensors.tokens)
    processors = LogitsProcessors(model.vocabulary, sampling, model.rules, opening, limit)
    for token in written:
        processors.add(token)
    # An English-only model that gives timestamps is told nothing, so its start is fed again.
    afresh = not (unfed or written)
    unfed = [*unfed, *written] or opening
    usual = SamplingRule(
        sampling.temperature, sampling.top_p, top_k=sampling.top_k, min_p=sampling.min_p
    )
    while len(written) < limit and written[-1:] != [model.end]:
        rule = _timed_rule(model, written, usual) if sampling.timestamps else usual
        token, log_probability, *_ = yield Feed(unfed, rule, afresh, processors.edits())
        tensors.tokens[len(written)] = token
        tensors.log_probabilities[len(written)] = log_probability
        written.append(token)
        processors.add(token)
        tensors.state[COUNT], unfed, afresh = len(written), [token], False


def _timed_rule(model: SpeechModel, written: list[int], usual: SamplingRule) -> SamplingRule:
    """Text stands between a pair of timestamps, and time never runs backwards."""
    first = model.first_timestamp
    if not written:
        return usual._replace(bans=_Bans.ALL_BUT_TIMESTAMPS, latest=model.latest_opening)
    last = next((token - first for token in reversed(written) if token >= first), 0)
    if written[-1] < first:
        return usual._replace(bans=_Bans.TIMED, earliest=last + 1, prefers_timestamps=True)
    if len(written) == 1 or written[-2] >= first:
        return usual._replace(bans=_Bans.TIMED, latest=-1)
    return usual._replace(bans=_Bans.TEXT, earliest=last, prefers_timestamps=True)
