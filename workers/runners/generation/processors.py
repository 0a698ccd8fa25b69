"""One sequence's logits processors: what its tokens so far do to the logits of its next.

They only fill in rows of numbers. The sampler's graph applies those, on a CPU or a GPU.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ortserve.workers.ipc.sequence import Sampling, TokenRules
from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.sampler import Edits
from ortserve.workers.runners.generation.sampler_graph import BANNED


class _NGrams:
    """The tokens that would complete an n-gram which has been seen."""

    def __init__(self, size: int, tokens: list[int]) -> None:
        self._size = size
        self._followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for end in range(size, len(tokens) + 1):
            self.add(tokens[end - size : end])

    def add(self, tokens: list[int]) -> None:
        """Notes the one that they end with."""
        if len(tokens) >= self._size:
            self._followers[tuple(tokens[-self._size : -1])].append(tokens[-1])

    def after(self, tokens: list[int]) -> list[int]:
        return self._followers.get(_last(tokens, self._size - 1), [])


class LogitsProcessors:
    def __init__(
        self,
        size: int,
        sampling: Sampling,
        rules: TokenRules,
        prompt: Sequence[int],
        limit: int,
        source: Sequence[int] = (),
        logit_bias: Sequence[tuple[int, float]] = (),
    ) -> None:
        """For a vocabulary of `size`, and at most `limit` tokens after the decoder's `prompt`."""
        self._size, self._sampling, self._rules, self._limit = size, sampling, rules, limit
        self._tokens, self._start = list(prompt), len(prompt)
        self._fixed: Array | None = None
        self._phrases = [each for each in rules.sequence_bias if len(each[0]) > 1]
        singles = [(tokens[0], bias) for tokens, bias in rules.sequence_bias if len(tokens) == 1]
        if biases := [*singles, *logit_bias]:
            self._fixed = np.zeros(size, np.float32)
            np.add.at(self._fixed, [token for token, _ in biases], [bias for _, bias in biases])
        own, copied = sampling.no_repeat_ngram_size, sampling.encoder_no_repeat_ngram_size
        self._own = _NGrams(own, self._tokens) if own else None
        # As in transformers, the prompt stands for the source where there is no encoder.
        source = list(source or prompt)
        self._copied = _NGrams(copied, source) if copied else None
        self._penalties: Array | None = None
        factors = sampling.repetition_penalty, sampling.encoder_repetition_penalty
        if factors != (1, 1) or sampling.presence_penalty or sampling.frequency_penalty:
            self._penalties = np.zeros((2, size), np.float32)
            self._penalties[0, source] = 1 / sampling.encoder_repetition_penalty - 1
            self._in_prompt, self._written = set(prompt), set[int]()
            self._repeat(list(self._in_prompt))

    def add(self, token: int) -> None:
        self._tokens.append(token)
        if self._own:
            self._own.add(self._tokens)
        if self._penalties is None:
            return
        self._penalties[1, token] += self._sampling.frequency_penalty
        if token not in self._written:
            self._written.add(token)
            self._penalties[1, token] += self._sampling.presence_penalty
            self._repeat([] if token in self._in_prompt else [token])

    def edits(self, allowed: Array | None = None) -> Edits:
        """`allowed` is a grammar's mask of booleans. It overrules what would leave it no token."""
        tokens = self._tokens
        phrases = [
            (phrase[-1], bias)
            for phrase, bias in self._phrases
            if len(phrase) <= len(tokens) and _last(tokens, len(phrase) - 1) == phrase[:-1]
        ]
        banned = self._banned()
        if allowed is None and (forced := self._forced()):
            allowed = np.isin(np.arange(self._size), forced)
        if allowed is None and not (banned or phrases):
            return Edits(self._fixed, self._penalties)
        # Twice, so that it outweighs a token that the model's own table bans.
        biases = np.zeros(self._size, "f") if allowed is None else ~allowed * np.float32(2 * BANNED)
        if self._fixed is not None:
            biases += self._fixed
        for token, bias in phrases:
            biases[token] += bias
        if banned and (allowed is None or allowed.sum() > allowed[list(set(banned))].sum()):
            biases[banned] += BANNED
        return Edits(biases, self._penalties)

    def _banned(self) -> list[int]:
        tokens, rules = self._tokens, self._rules
        written = len(tokens) - self._start
        banned = [w[-1] for w in rules.bad_words if _last(tokens, len(w) - 1) == w[:-1]]
        for ngrams in filter(None, (self._own, self._copied)):
            banned += ngrams.after(tokens)
        if written < self._sampling.min_tokens:
            banned += rules.ends
        if written == (self._start == 1 and bool(rules.forced_first)):
            banned += rules.suppressed_at_first
        return banned

    def _forced(self) -> list[int]:
        if self._rules.forced_last and len(self._tokens) - self._start == self._limit - 1:
            return self._rules.forced_last
        return self._rules.forced_first if len(self._tokens) == 1 else []

    def _repeat(self, tokens: list[int]) -> None:
        assert self._penalties is not None
        excess = self._penalties[0]
        excess[tokens] = (excess[tokens] + 1) * self._sampling.repetition_penalty - 1


def _last(tokens: list[int], count: int) -> tuple[int, ...]:
    return tuple(tokens[max(0, len(tokens) - count) :])
