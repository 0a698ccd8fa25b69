"""What a runner tells of its model, so that its decoder can be opened."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortserve.workers.ipc.tensors import Array
from ortserve.workers.runners.generation.sampler_graph import TokenTable

_PROBED_SOURCE = 7


class TrialSequence(NamedTuple):
    """A real input, on which forms are judged. Past its tokens it goes on greedily."""

    tokens: list[int]
    # What the encoder takes, where there is one.
    source: Array | None = None


@dataclass(frozen=True)
class EncoderSpec:
    path: str
    # The most positions of its output, and their width.
    capacity: int
    width: int
    # Every source has exactly that many.
    whole: bool = False
    # Whether it runs in fp16 with its decoder. Text encoders such as T5's overflow.
    halves: bool = False


@dataclass(frozen=True)
class DecoderSpec:
    path: str
    vocabulary: TokenTable
    context: int
    # Called only when a check needs them.
    examples: Callable[[], Sequence[TrialSequence]]
    # The tokens that end a sequence.
    ends: Collection[int]
    encoder: EncoderSpec | None = None
    # The tokens that memory is planned for in each row, where that is less than the context.
    share: int | None = None

    def random_source(self) -> Array | None:
        """In the place of one row of the encoder's output."""
        if not (encoder := self.encoder):
            return None
        length = encoder.capacity if encoder.whole else min(_PROBED_SOURCE, encoder.capacity)
        return np.random.default_rng(0).standard_normal((1, length, encoder.width), np.float32)
