"""What an ingress and a worker share of one sequence.

Its tensors lie in the request's slot, and hold all that there is to know of it. The cache only
saves work, so any worker can take a sequence up from where another left it.
"""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from ortserve.workers.ipc.tensors import Array, Tensors

# The places in `state`. The count is written last, so it never covers a token that is not there.
# CACHED is how many of the prompt's tokens came from the prefix cache.
COUNT, LANGUAGE, NO_SPEECH, CACHED, FAULT = range(5)
# The values at FAULT, with which a sequence ends early.
NOT_FINITE, GRAMMAR_TOO_COMPLEX = 1, 2
# The sampler's graphs have fixed sizes: the largest `top_k`, and the most alternatives reported.
MOST_TOP_K, MOST_LIKELIEST = 1024, 20


class Sampling(Struct, frozen=True, array_like=True):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    # These mean what they do in transformers, and the two that it lacks what they do at OpenAI.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    # No end token comes before so many others.
    min_tokens: int = 0
    # Whether log-probabilities are wanted, and how many of `tokens` are there only to be scored.
    scored: bool = False
    given: int = 0
    # Sequences share the prefix cache only where this is equal. With None, it is not used.
    tenant: bytes | None = None
    # A speech model's. Tokens are timed within so many of the encoder's positions, if any.
    translate: bool = False
    timestamps: bool = False
    aligned_positions: int = 0


class TokenRules(Struct, frozen=True, kw_only=True):
    """The tokens that a model's saved settings name, for its logits processors."""

    ends: list[int] = []
    # Phrases whose last token may not follow the others, or has this added where it would.
    bad_words: list[tuple[int, ...]] = []
    sequence_bias: list[tuple[tuple[int, ...], float]] = []
    suppressed_at_first: list[int] = []
    # One of these must follow a prompt of one token, and be the last that there is room for.
    forced_first: list[int] = []
    forced_last: list[int] = []


@dataclass(frozen=True)
class SequenceTensors:
    prompt: Array
    # What the encoder reads: a text's tokens, or a window's features. Empty with no encoder.
    source: Array
    state: Array
    # As long as the most that may be written. An end token is written too.
    tokens: Array
    log_probabilities: Array
    # [tokens, 2, alternatives]: the likeliest tokens at each place, and their log-probabilities.
    likeliest: Array
    # Pairs of a token and what is added to its logit.
    logit_bias: Array
    # The UTF-8 of a grammar that the text must fit. Empty for free text.
    grammar: Array
    # The second at which each token ends, where they are timed.
    times: Array


def new_tensors(prompt: Array, source: Array, limit: int, language: int = 0) -> Tensors:
    """The fields of SequenceTensors, before the first token."""
    return {
        "prompt": prompt.astype(np.int64),
        "source": source,
        "state": np.array([0, language, 0, 0, 0], np.float64),
        "tokens": np.zeros(limit, np.int32),
        "log_probabilities": np.zeros(limit, np.float32),
        "likeliest": np.zeros((limit, 2, 0), np.float32),
        "logit_bias": np.zeros((0, 2), np.float32),
        "grammar": np.zeros(0, np.uint8),
        "times": np.zeros(0, np.float32),
    }
