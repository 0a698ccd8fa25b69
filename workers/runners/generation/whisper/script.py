"""The course of one window: its language, whether it holds speech, and then its text."""

import enum

import numpy as np

from ortserve.workers.ipc.sequence import COUNT, LANGUAGE, NO_SPEECH, Sampling, SequenceTensors
from ortserve.workers.runners.generation.generator import Feed, Script
from ortserve.workers.runners.generation.sampler_graph import BANNED, Rule, TokenTable
from ortserve.workers.runners.generation.whisper.vocabulary import DETECT, Vocabulary


class _Bans(enum.IntEnum):
    USUAL, FIRST, ALL_BUT_LANGUAGES, TIMED, TEXT, ALL_BUT_TIMESTAMPS = range(6)


def choices(vocabulary: Vocabulary) -> TokenTable:
    bans = np.zeros((len(_Bans), vocabulary.size), np.float32)
    bans[:, vocabulary.suppressed] = BANNED
    bans[_Bans.FIRST, vocabulary.suppressed_at_first] = BANNED
    bans[_Bans.ALL_BUT_LANGUAGES] = BANNED
    bans[_Bans.ALL_BUT_LANGUAGES, list(vocabulary.languages.values())] = 0
    bans[_Bans.TIMED :, vocabulary.no_timestamps] = BANNED
    bans[_Bans.TEXT, : vocabulary.end] = BANNED
    bans[_Bans.ALL_BUT_TIMESTAMPS, : vocabulary.first_timestamp] = BANNED
    return TokenTable(vocabulary.size, bans, vocabulary.first_timestamp, vocabulary.no_speech)


def script(vocabulary: Vocabulary, tensors: SequenceTensors, sampling: Sampling) -> Script:
    state, prompt = tensors.state, tensors.prompt.tolist()
    written: list[int] = tensors.tokens[: int(state[COUNT])].tolist()
    before, heard = [vocabulary.start_of_prompt, *prompt] if prompt else [], None
    if vocabulary.languages and state[LANGUAGE] == DETECT:
        # The language is read from the start token alone, so that no prompt sways it.
        heard = yield Feed([vocabulary.start], Rule(bans=_Bans.ALL_BUT_LANGUAGES))
        state[LANGUAGE] = heard.token
    if prompt or not heard:
        heard = yield Feed([*before, vocabulary.start], Rule(), afresh=True)
    state[NO_SPEECH] = heard.watched_probability
    unfed = [*vocabulary.instructions(int(state[LANGUAGE]), sampling), *written]
    # An English-only model that gives timestamps is told nothing, so its start is fed again.
    afresh = not unfed
    unfed = unfed or [*before, vocabulary.start]
    usual = Rule(sampling.temperature)
    while len(written) < len(tensors.tokens) and written[-1:] != [vocabulary.end]:
        if sampling.timestamps:
            rule = _timed_rule(vocabulary, written, sampling.temperature)
        else:
            rule = usual if written else Rule(sampling.temperature, bans=_Bans.FIRST)
        token, log_probability, *_ = yield Feed(unfed, rule, afresh)
        tensors.tokens[len(written)] = token
        tensors.log_probabilities[len(written)] = log_probability
        written.append(token)
        state[COUNT], unfed, afresh = len(written), [token], False


def _timed_rule(vocabulary: Vocabulary, written: list[int], temperature: float) -> Rule:
    """Text stands between a pair of timestamps, and time never runs backwards."""
    first = vocabulary.first_timestamp
    if not written:
        return Rule(temperature, bans=_Bans.ALL_BUT_TIMESTAMPS, latest=vocabulary.latest_opening)
    last = next((token - first for token in reversed(written) if token >= first), 0)
    if written[-1] < first:
        return Rule(temperature, bans=_Bans.TIMED, earliest=last + 1, prefers_timestamps=True)
    if len(written) == 1 or written[-2] >= first:
        return Rule(temperature, bans=_Bans.TIMED, latest=-1)
    return Rule(temperature, bans=_Bans.TEXT, earliest=last, prefers_timestamps=True)
