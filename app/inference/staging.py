"""One set of inputs on its way through a worker: into a slot, and back out as arrays.

    slot:  | input | input | ... | outputs of part 0 | outputs of part 1 | ...

Inputs that already lie in the arena stay where they are.
"""

import numpy as np

from ortserve.app.errors import Invalid
from ortserve.app.inference.model import Model
from ortserve.app.inference.plans import Plan, RowRange, key_for
from ortserve.app.inference.slots import Slot, Slots
from ortserve.workers.ipc.arena import aligned
from ortserve.workers.ipc.messages import Placed
from ortserve.workers.ipc.tensors import Array, Tensors, pack_strings

# Below this size a copy is quicker than finding out whether it is needed.
IN_PLACE_BYTES = 32 * 1024


class StagedInputs:
    __slots__ = ("_copies", "_inputs", "_slots", "copied_bytes", "key", "placed", "plan", "slot")
    slot: Slot

    def __init__(self, slots: Slots, model: Model, plan: Plan, inputs: Tensors) -> None:
        """Checks the values and lays them out. Nothing is allocated yet."""
        traits = model.traits
        self.plan = plan
        self.key = key_for(plan, traits, inputs)
        self._slots = slots
        # Kept, since a worker may read them in place.
        self._inputs = tuple(inputs.values())
        self._copies: list[tuple[Placed, Array]] = []
        self.copied_bytes = 0
        if len(plan.cuts) == 1:
            self.placed = [self._lay_out(inputs)]
        else:
            shared = traits.shared_inputs
            self.placed = [self._lay_out(_rows(inputs, cut, shared)) for cut in plan.cuts]

    def _lay_out(self, inputs: Tensors) -> list[Placed]:
        placed = []
        for name, array in inputs.items():
            datatype = self.plan.datatypes[name]
            source = _packed(name, array) if datatype == "BYTES" else array
            size = source.nbytes
            offset = self._slots.offset_of(source) if size >= IN_PLACE_BYTES else None
            tensor = Placed(name, datatype, array.shape, offset or 0, size)
            if offset is None:
                tensor.offset = self.copied_bytes
                self.copied_bytes += aligned(size)
                self._copies.append((tensor, source))
            placed.append(tensor)
        return placed

    def size(self) -> int:
        return self.copied_bytes + self.plan.output_space

    def fill(self, slot: Slot) -> None:
        self.slot = slot
        for tensor, source in self._copies:
            np.ndarray(source.shape, source.dtype, slot, tensor.offset)[...] = source
            tensor.offset += slot.offset
        self._copies.clear()

    def join(self, parts: list[Tensors]) -> Tensors:
        """The parts' outputs as one, in order."""
        joined = {}
        for name in self.plan.wanted:
            pieces = [part[name] for part in parts]
            if len(self.plan.wanted) == 1 and self._fill_their_spaces(pieces):
                shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
                joined[name] = np.ndarray(shape, pieces[0].dtype, self.slot, self.copied_bytes)
            else:
                joined[name] = np.concatenate(pieces)
        return joined

    def _fill_their_spaces(self, pieces: list[Array]) -> bool:
        return all(
            piece.base is self.slot
            and piece.nbytes == cut.output_space
            and piece.shape[1:] == pieces[0].shape[1:]
            for piece, cut in zip(pieces, self.plan.cuts, strict=True)
        )


def _rows(inputs: Tensors, cut: RowRange, shared: tuple[str, ...]) -> Tensors:
    rows = slice(cut.start, cut.start + cut.rows)
    return {name: array if name in shared else array[rows] for name, array in inputs.items()}


def _packed(name: str, strings: Array) -> Array:
    try:
        return np.frombuffer(pack_strings(strings), np.uint8)
    except (AttributeError, UnicodeError):
        raise Invalid(f"input '{name}': expected every element to be valid text") from None
