import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.app.errors import Refused, TooLarge
from ortserve.app.inference.slots import Slots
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
