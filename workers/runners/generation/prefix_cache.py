"""Keeps the keys and values of sequences that have left, for later ones that start as they did.

They lie packed in a ring, where the newest overwrites the oldest. A chat that goes on is saved
again with each turn, so what is in use stays. A tenant finds only what it has left itself.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortserve.workers.runners.generation.decoder import Decoder

# Fewer tokens than this are computed about as fast as they are copied.
LEAST_TOKENS = 32
_TOKEN = np.dtype(np.int32)


class _Prefix(NamedTuple):
    # They sort so that a prompt's longest match is one of its two neighbours.
    tenant: bytes
    tokens: bytes
    # In the ring, counted in tokens.
    start: int = 0
    length: int = 0


def shared_length(one: bytes, other: bytes) -> int:
    """How many tokens two results of `packed` start with alike."""
    count = min(len(one), len(other)) // _TOKEN.itemsize
    differs = np.frombuffer(one, _TOKEN, count) != np.frombuffer(other, _TOKEN, count)
    return int(differs.argmax()) if differs.any() else count


def packed(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, _TOKEN).tobytes()


class PrefixCache:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._capacity = decoder.prefix_bytes and decoder.prefix_bytes // decoder.token_bytes
        self._address = decoder.memory.allocate(decoder.prefix_bytes) if self._capacity else 0
        self._sorted: list[_Prefix] = []
        self._by_age: deque[_Prefix] = deque()
        self._end = 0

    def longest(self, tenant: bytes, tokens: bytes) -> int:
        return self._match(tenant, tokens)[0]

    def save(self, row: int, tenant: bytes, tokens: bytes) -> None:
        """The row holds these tokens from its first position on."""
        length = min(len(tokens) // _TOKEN.itemsize, self._capacity)
        tokens = tokens[: length * _TOKEN.itemsize]
        if length < LEAST_TOKENS or self.longest(tenant, tokens) == length:
            return
        if self._end + length > self._capacity:
            self._evict(self._capacity)
            self._end = 0
        self._evict(self._end + length)
        prefix = _Prefix(tenant, tokens, self._end, length)
        self._decoder.save(row, length, self._address_of(prefix))
        self._sorted.insert(bisect_left(self._sorted, prefix), prefix)
        self._by_age.append(prefix)
        self._end += length

    def restore(self, row: int, tenant: bytes, tokens: bytes) -> int:
        """Gives a row just opened all that is saved of these tokens, and returns how many."""
        length, prefix = self._match(tenant, tokens)
        if prefix is None or length < LEAST_TOKENS:
            return 0
        self._decoder.restore(row, length, self._address_of(prefix), prefix.length)
        return length

    def close(self) -> None:
        if self._capacity:
            self._decoder.memory.free(self._address)
        self._capacity, self._sorted = 0, []

    def _match(self, tenant: bytes, tokens: bytes) -> tuple[int, _Prefix | None]:
        place = bisect_left(self._sorted, _Prefix(tenant, tokens))
        near = [p for p in self._sorted[max(0, place - 1) : place + 1] if p.tenant == tenant]
        return max(((shared_length(each.tokens, tokens), each) for each in near), default=(0, None))

    def _evict(self, until: int) -> None:
        """All that start between the newest one's end and there."""
        while self._by_age and self._end <= self._by_age[0].start < until:
            del self._sorted[bisect_left(self._sorted, self._by_age.popleft())]

    def _address_of(self, prefix: _Prefix) -> int:
        return self._address + prefix.start * self._decoder.token_bytes
