"""Greedy decoding of a batch of windows.

All rows of a batch stand at the same position at every step, so nothing is padded or masked, and
no row can see another.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from workers.faults import InputError
from workers.ipc.tensors import Array
from workers.runner import BatchItem
from workers.whisper.network import Cache, Network
from workers.whisper.vocabulary import DETECT, Vocabulary

# Dropping rows copies the cache of those that stay, which costs about as much as two steps.
_DROP_AT_SHARE_FINISHED = 0.25
# Whisper makes words up for noise. Where it expects no speech, its text is discarded if it was
# unsure of it (these are its authors' thresholds) or wrote one token: hiss gives a firm "you".
_NO_SPEECH_PROBABILITY = 0.6
_UNSURE_LOG_PROBABILITY = -1.0


class _Opened(NamedTuple):
    """A batch that is about to choose its first tokens."""

    logits: Array
    cache: Cache
    # The logits that followed the start token, where the model says whether it hears speech.
    at_start: Array


class WhisperRunner:
    depth = 1
    buckets: Sequence[tuple[int, int]] = ()

    def __init__(self, network: Network, vocabulary: Vocabulary) -> None:
        self._network = network
        self._vocabulary = vocabulary
        self._languages = np.array(sorted(vocabulary.languages.values()), np.int64)

    def start(self, items: Sequence[BatchItem]) -> None:
        features = np.concatenate([item.inputs["features"] for item in items])
        languages = np.concatenate([item.inputs["language"] for item in items])
        prompt = items[0].inputs.get("prompt", np.zeros(0, np.int64))
        self._check(languages, prompt)
        tokens = np.full(
            (len(features), self._vocabulary.positions), self._vocabulary.end, np.int32
        )
        if len(features):
            heard = self._network.encode(features)
            self._write(tokens, self._open(heard, languages, prompt))
        ends = np.cumsum([len(item.inputs["features"]) for item in items])
        for item, first, end in zip(items, [0, *ends], ends, strict=False):
            outputs = {"tokens": tokens[first:end], "spoken_language": languages[first:end]}
            item.answer({name: outputs[name] for name in item.wanted})

    def close(self) -> None:
        del self._network

    def _check(self, languages: Array, prompt: Array) -> None:
        if not np.isin(languages, [DETECT, *self._languages]).all():
            raise InputError(f"'language' must hold this model's language tokens, or {DETECT}")
        if len(prompt) > (longest := self._vocabulary.longest_prompt):
            raise InputError(f"'prompt' may hold {longest} tokens, and has {len(prompt)}")

    def _open(self, heard: ort.OrtValue, languages: Array, prompt: Array) -> _Opened:
        """Feed all that comes before the text. Languages left to detect are filled in."""
        network, vocabulary, rows = self._network, self._vocabulary, len(languages)
        opening = [vocabulary.start_of_prompt, *prompt] if len(prompt) else []
        opening.append(vocabulary.start)
        columns = [np.full(rows, token, np.int64) for token in opening]
        if len(self._languages):
            columns += [languages, np.full(rows, vocabulary.transcribe, np.int64)]
        columns.append(np.full(rows, vocabulary.no_timestamps, np.int64))

        if len(self._languages) and (languages == DETECT).any():
            # The language is read from the start token alone, so that no prompt sways it.
            logits, cache = network.begin(heard, np.full((rows, 1), vocabulary.start, np.int64))
            at_start = logits[:, 0]
            likeliest = self._languages[at_start[:, self._languages].argmax(axis=1)]
            np.copyto(languages, likeliest, where=languages == DETECT)
            if not len(prompt):
                # Three steps cost less than projecting the audio for the cache a second time.
                for column in columns[1:]:
                    logits = network.step(cache, column)
                return _Opened(logits, cache, at_start)
        logits, cache = network.begin(heard, np.stack(columns, axis=1))
        return _Opened(logits[:, -1], cache, logits[:, len(opening) - 1])

    def _write(self, tokens: Array, opened: _Opened) -> None:
        """Fill in each row's tokens, until it ends or the decoder can see no further."""
        vocabulary = self._vocabulary
        logits, cache, at_start = opened
        no_speech = np.exp(_log_softmax(at_start)[:, vocabulary.no_speech]) > _NO_SPEECH_PROBABILITY
        confidence = np.zeros(len(tokens))
        # For each row of the cache: the row of `tokens` that it writes, and whether it still does.
        rows = np.arange(len(tokens))
        writing = np.ones(len(tokens), bool)
        logits[:, vocabulary.suppressed_at_first] = -np.inf
        room = vocabulary.positions - cache.length
        for position in range(room):
            logits[:, vocabulary.suppressed] = -np.inf
            chosen = logits.argmax(axis=1)
            if (doubted := writing & no_speech[rows]).any():
                confidence[rows[doubted]] += _log_softmax(logits[doubted]).max(axis=1)
            writing &= chosen != vocabulary.end
            tokens[rows[writing], position] = chosen[writing]
            if not writing.any() or position == room - 1:
                break
            if 1 - writing.mean() >= _DROP_AT_SHARE_FINISHED:
                self._network.keep(cache, np.flatnonzero(writing))
                rows, chosen, writing = rows[writing], chosen[writing], writing[writing]
            logits = self._network.step(cache, chosen)
        lengths = (tokens != vocabulary.end).sum(axis=1)
        unsure = confidence / (lengths + 1) < _UNSURE_LOG_PROBABILITY
        tokens[no_speech & (unsure | (lengths == 1))] = vocabulary.end


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result
