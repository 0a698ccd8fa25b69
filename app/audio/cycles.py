"""PyAV leaves a resampler or a codec, of up to a megabyte, in a cycle of only a few objects.

Those would take a thousand requests to set a collection off, so every sixteenth does.
"""

import gc
from itertools import cycle

_is_due = cycle([False] * 15 + [True])


def collect_if_due() -> None:
    if next(_is_due):
        gc.collect()
