"""A decoder's fixed memory: a row of cache for each sequence, and a step's inputs and outputs."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from ortserve.workers.ipc.arena import aligned
from ortserve.workers.ipc.tensors import Array, Shape
from ortserve.workers.runners.generation.attention import SOURCE_LENGTHS, STARTS, updated
from ortserve.workers.runners.generation.export import LOGITS, TOKENS
from ortserve.workers.runners.generation.memory import CpuMemory
from ortserve.workers.runners.generation.step_graph import Cache, Layout
from ortserve.workers.runners.gpu.device_api import Memory

# The most tokens of a prompt that one run feeds.
CHUNK = 128


class _Tensor(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    # Of one row.
    shape: Shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Filled(NamedTuple):
    """How many positions of a row's own caches, and of those for its source, were written."""

    own: int = 0
    source: int = 0

    def of(self, cache: Cache) -> int:
        return self.source if cache.cross else self.own


def token_bytes(layout: Layout) -> int:
    own = [cache.shape for cache in layout.caches if not cache.cross]
    return sum(heads * width for heads, _, width in own) * (2 if layout.half else 4)


def prefix_bytes(layout: Layout) -> int:
    """What each row adds to the room for saved prefixes. With an encoder, none is ever shared."""
    has_source = any(cache.cross for cache in layout.caches)
    return 0 if has_source else token_bytes(layout) * layout.share // 4


def row_bytes(layout: Layout) -> int:
    """The most memory that one more row can come to take."""
    sources = sum(math.prod(cache.shape) for cache in layout.caches if cache.cross)
    cached = sources * (2 if layout.half else 4) + layout.share * token_bytes(layout)
    # For each token: a logit, and the sampler's bias and two penalties.
    return cached + 16 * layout.vocabulary + prefix_bytes(layout)


class Buffers:
    """`host` mirrors the small tensors, which go to and from the device by name."""

    def __init__(self, memory: Memory, layout: Layout, rows: int, shapes: dict[str, Shape]) -> None:
        self._memory, self._caches = memory, layout.caches
        self._addresses: list[int] = []
        self._locked = 0
        self._tensors: dict[str, _Tensor] = {}
        self.host: dict[str, Array] = {}
        try:
            self._allocate(layout, rows, shapes)
        except BaseException:
            self.close()
            raise

    def _allocate(self, layout: Layout, rows: int, shapes: dict[str, Shape]) -> None:
        element = np.dtype(np.float16 if layout.half else np.float32)
        large = {cache.name: _Tensor(0, element, cache.shape) for cache in layout.caches}
        large[LOGITS] = _Tensor(0, np.dtype(np.float32), (1, layout.vocabulary))
        for name, tensor in large.items():
            self._addresses.append(self._memory.allocate(rows * tensor.row_bytes))
            self._tensors[name] = tensor._replace(address=self._addresses[-1])
        small: dict[str, Array] = {
            TOKENS: np.empty(max(rows, CHUNK), np.int64),
            STARTS: np.empty(rows, np.int64),
            SOURCE_LENGTHS: np.empty(rows, np.int64),
            **{name: np.empty((rows, *shape), np.float32) for name, shape in shapes.items()},
        }
        size, start = sum(aligned(array.nbytes) for array in small.values()), 0
        self._addresses.append(self._memory.allocate(size))
        self._locked = self._memory.allocate_locked(size)
        mirror = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._locked))
        if not isinstance(self._memory, CpuMemory):
            mirror.fill(0)
            self._memory.clear(self._addresses[-1], size, self._memory.compute)
        for name, like in small.items():
            self.host[name] = np.ndarray(like.shape, like.dtype, mirror, start)
            self._tensors[name] = _Tensor(self._addresses[-1] + start, like.dtype, like.shape[1:])
            start += aligned(like.nbytes)
        self._inputs_bytes = self._tensors[next(iter(shapes))].address - self._addresses[-1]

    def bind(self, session: Any, rows: int, first_row: int = 0, tokens: int = 1) -> Any:
        """Whatever the session takes and gives of these buffers. Only caches have a first row."""
        binding, device = session.io_binding(), self._memory.device_type
        names = {updated(cache.name): cache.name for cache in self._caches}
        sides = (
            (binding.bind_input, session.get_inputs()),
            (binding.bind_output, session.get_outputs()),
        )
        cached = set(names.values())
        for bind, ports in sides:
            for port in ports:
                name = names.get(port.name, port.name)
                if tensor := self._tensors.get(name):
                    address = tensor.address + first_row * tensor.row_bytes * (name in cached)
                    shape = (rows, tokens) if name == TOKENS else (rows, *tensor.shape)
                    bind(port.name, device, 0, tensor.dtype, shape, address)
        return binding

    def upload(self) -> None:
        """The step graph's inputs."""
        memory = self._memory
        memory.copy(self._addresses[-1], self._locked, self._inputs_bytes, memory.compute)

    def upload_rows(self, name: str, first: int, count: int) -> None:
        tensor, memory = self._tensors[name], self._memory
        target = tensor.address + first * tensor.row_bytes
        source = self._locked + target - self._addresses[-1]
        memory.copy(target, source, count * tensor.row_bytes, memory.compute)

    def download(self, name: str, target: Array) -> Array:
        """Waits for all that was launched."""
        memory = self._memory
        memory.copy(target.ctypes.data, self._tensors[name].address, target.nbytes, memory.compute)
        memory.wait_for(memory.compute)
        return target

    def clear_row(self, row: int, filled: Filled) -> None:
        """A CPU clears only what was written: its memory comes zeroed, and touching it is slow."""
        memory = self._memory
        for cache in self._caches:
            if not cache.read_whole:
                continue
            start, pitch, width, heads = self._lines(cache, row, filled.of(cache))
            if isinstance(memory, CpuMemory):
                for head in range(heads):
                    memory.clear(start + head * pitch, width, memory.compute)
            elif not cache.cross:
                memory.clear(start, heads * pitch, memory.compute)

    def move_row(self, source: int, target: int, filled: Filled, replaced: Filled) -> None:
        """Nothing that the target held stays where a step reads."""
        memory = self._memory
        for cache in self._caches:
            length = filled.of(cache)
            if cache.read_whole:
                is_zeroed = isinstance(memory, CpuMemory)
                length = max(length, replaced.of(cache)) if is_zeroed else cache.shape[1]
            start, pitch, width, heads = self._lines(cache, source, length)
            if width:
                end = self._lines(cache, target, length)[0]
                memory.copy_lines(end, pitch, start, pitch, width, heads, memory.compute)

    def trim_row(self, row: int, length: int) -> None:
        """On a CPU: gives back the memory of the positions from this one on."""
        assert isinstance(self._memory, CpuMemory)
        for cache in self._caches:
            start, pitch, width, heads = self._lines(cache, row, length)
            for line in range(start, start + heads * pitch, pitch):
                self._memory.discard(self._tensors[cache.name].address, line + width, line + pitch)

    def save_row(self, row: int, length: int, address: int) -> None:
        memory = self._memory
        for cache in self._caches:
            start, pitch, width, heads = self._lines(cache, row, length)
            memory.copy_lines(address, width, start, pitch, width, heads, memory.compute)
            address += width * heads

    def restore_row(self, row: int, length: int, address: int, saved: int) -> None:
        memory = self._memory
        for cache in self._caches:
            start, pitch, width, heads = self._lines(cache, row, length)
            packed = self._lines(cache, row, saved)[2]
            memory.copy_lines(start, pitch, address, packed, width, heads, memory.compute)
            address += packed * heads

    def write_row(self, name: str, row: int, values: Array) -> None:
        """On a CPU: the first positions of a cache, as [1, heads, positions, width]."""
        cache = next(cache for cache in self._caches if cache.name == name)
        start, pitch, width, heads = self._lines(cache, row, values.shape[2])
        memory = self._memory
        memory.copy_lines(start, pitch, values.ctypes.data, width, width, heads, memory.compute)

    def close(self) -> None:
        self.host.clear()
        while self._addresses:
            self._memory.free(self._addresses.pop())
        if self._locked:
            self._memory.free_locked(self._locked)
            self._locked = 0

    def _lines(self, cache: Cache, row: int, length: int) -> tuple[int, int, int, int]:
        """Of a row's first positions: their address, a head's bytes and theirs, and the heads."""
        tensor, (heads, capacity, _) = self._tensors[cache.name], cache.shape
        pitch = tensor.row_bytes // heads
        width = pitch // capacity * min(length, capacity)
        return tensor.address + row * tensor.row_bytes, pitch, width, heads
