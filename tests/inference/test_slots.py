import os
from time import monotonic

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.app.errors import Refused, TooLarge
from ortserve.app.inference.slots import UNUSED_SECONDS, Lease, Slots
from ortserve.app.settings import MIB
from ortserve.workers.ipc.arena import Arena, create_memory


def slots_of(size):
    descriptor = create_memory(size)
    arena = Arena(descriptor)
    os.close(descriptor)
    return Slots(arena)


@pytest.mark.parametrize(
    "view",
    [
        lambda slot: slot[3:9],
        lambda slot: slot.data[3:9],
        lambda slot: np.ndarray((2, 2), "f4", slot, 16).T[0].reshape(-1),
        lambda slot: np.frombuffer(slot.data[8:], "u1")[::2],
    ],
)
def test_any_view_keeps_its_slot(view):
    slots = slots_of(4096)
    kept = view(slots.allocate(100))
    assert slots.held() == 128
    del kept
    assert slots.held() == 0


def test_full_is_told_apart_from_too_large():
    slots = slots_of(4096)
    kept = slots.allocate(3000)
    with pytest.raises(Refused):
        slots.allocate(2000)
    with pytest.raises(TooLarge, match="--memory"):
        slots.allocate(5000)
    del kept
    assert slots.allocate(2000).offset == 0


def test_large_requests_leave_room_for_small_ones():
    slots = slots_of(32 << 20)
    kept = [slots.allocate(1 << 20) for _ in range(30)]
    with pytest.raises(Refused):
        slots.allocate(1 << 20)
    assert slots.allocate(1000).offset == len(kept) << 20


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(-20, 700)))
def test_slots_never_overlap_and_all_memory_comes_back(steps):
    slots, live = slots_of(1 << 16), []
    for number, step in enumerate(steps):
        if step >= 0:
            live.append((number % 251, slots.allocate(step)))
            live[-1][1][:] = number % 251
        elif live:
            del live[-step % len(live)]
        assert all((np.asarray(slot) == mark).all() for mark, slot in live)
    live.clear()
    assert slots.allocate(slots.largest).offset == 0


@pytest.fixture
def descriptor():
    yield (descriptor := create_memory(64 * MIB))
    os.close(descriptor)


def resident(descriptor):
    return os.fstat(descriptor).st_blocks * 512


def filled(slots, size):
    (slot := slots.allocate(size))[:] = 7
    return slot


@pytest.mark.parametrize("locked", [False, True])
def test_unused_pages_go_back_unless_a_gpu_may_have_locked_them(descriptor, locked):
    slots, before = Slots(Arena(descriptor), locked=locked), monotonic()
    first, middle, last = (filled(slots, size) for size in (9 * MIB + 64, 40 * MIB, 64))
    del middle
    slots.sweep(before + UNUSED_SECONDS)
    assert resident(descriptor) > 49 * MIB
    slots.sweep(monotonic() + UNUSED_SECONDS + 1)
    assert resident(descriptor) > 49 * MIB if locked else resident(descriptor) <= 12 * MIB
    assert first.min() == last.min() == 7


def test_resident_pages_and_leases_fit_the_memory_together(descriptor):
    slots = Slots(Arena(descriptor), locked=False)
    kept = filled(slots, 10 * MIB)
    filled(slots, 45 * MIB)
    with Lease(slots, 4 * MIB):
        assert resident(descriptor) >= 55 * MIB
    with Lease(slots, 40 * MIB):
        assert resident(descriptor) <= 24 * MIB
        assert kept.min() == filled(slots, 8 * MIB).min() == 7
