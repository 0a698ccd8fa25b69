"""What an ingress and a worker share of one sequence.

Its tensors lie in the request's slot, and hold all that there is to know of it. The cache only
saves work, so any worker can take a sequence up from where another left it.
"""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from ortserve.workers.ipc.tensors import Array, Tensors

# The places in `state`. The count is written last, so it never covers a token that is not there.
COUNT, LANGUAGE, NO_SPEECH = range(3)


class Sampling(Struct, frozen=True, array_like=True):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    # Whisper's.
    translate: bool = False
    timestamps: bool = False


@dataclass(frozen=True)
class SequenceTensors:
    prompt: Array
    # What the encoder reads: a text's tokens, or a window's features. Empty with no encoder.
    source: Array
    state: Array
    # As long as the most that may be written. An end token is written too.
    tokens: Array
    log_probabilities: Array


def new_tensors(prompt: Array, source: Array, limit: int, language: int = 0) -> Tensors:
    """The fields of SequenceTensors, before the first token."""
    return {
        "prompt": prompt.astype(np.int64),
        "source": source,
        "state": np.array([0, language, 0], np.float64),
        "tokens": np.zeros(limit, np.int32),
        "log_probabilities": np.zeros(limit, np.float32),
    }
