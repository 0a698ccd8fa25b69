import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.app.scheduling.sequences import Sequence, Sequences


def table(rows, opening=1e-3):
    sequences = Sequences(rows)
    sequences.learn(9, opened=1, opening=opening, stepping=0)
    return sequences


def add(sequences, request, deadline=100, priority=10, count=1):
    added = [Sequence(request, priority, deadline, None) for _ in range(count)]
    for sequence in added:
        sequences.add(sequence)
    return added


def test_workers_get_equal_shares():
    sequences = table(16)
    for request in range(6):
        add(sequences, request)
    assert [len(sequences.join(worker, [0, 1], 0)) for worker in (0, 1)] == [3, 3]


def test_a_long_recording_leaves_a_row_which_a_clip_gets_at_once():
    sequences = table(4)
    add(sequences, "long", deadline=3600, count=9)
    assert len(sequences.join(0, [0], 0)) == 3
    sequences.learn(0, opened=3, opening=0.003, stepping=0)
    assert add(sequences, "clip", deadline=30) == sequences.join(0, [0], 1)


def test_the_last_row_goes_to_no_sequence_that_would_be_displaced_at_once():
    sequences = table(3)
    windows = add(sequences, "long", priority=1, count=5)
    add(sequences, "clip")
    assert sequences.join(0, [0], 0) == sequences.running[0] == windows[:2]


@pytest.mark.parametrize(("deadline", "waits"), [(30.5, 0), (40, 2), (3600, 9)])
def test_a_slow_opening_waits_for_the_steps_of_more_urgent_sequences(deadline, waits):
    sequences = table(8, opening=0.5)
    add(sequences, "long", deadline=deadline, count=3)
    assert add(sequences, "clip", deadline=30) == sequences.join(0, [0], 0)
    sequences.learn(0, opened=1, opening=0.5, stepping=0)
    joined = []
    for _ in range(waits + 1):
        sequences.learn(0, opened=0, opening=0, stepping=0.21)
        joined.append(len(sequences.join(0, [0], 0)))
    assert joined == [0] * waits + [1]


def test_a_more_urgent_sequence_takes_the_least_urgent_ones_row():
    sequences = table(2)
    early, late = add(sequences, 1, deadline=5) + add(sequences, 2, deadline=9)
    sequences.join(0, [0], 0)
    add(sequences, 3, deadline=1)
    assert not sequences.join(0, [0], 0)
    urgent = add(sequences, 4, priority=1)
    assert sequences.join(0, [0], 0) == urgent
    assert (early.worker, late.worker) == (0, None)


def test_the_wait_is_that_for_a_row_behind_the_more_urgent():
    sequences = table(2, opening=1e-9)
    (first,) = add(sequences, 0)
    sequences.join(0, [0], 0)
    sequences.finish(first, 4)
    for request in range(5):
        add(sequences, request, deadline=50)
    sequences.join(0, [0], 4)
    waits = [sequences.wait(Sequence("new", 10, deadline, None), 1) for deadline in (10, 60)]
    assert waits == [2, 8]
    assert sequences.wait(Sequence("urgent", 1, 60, None), 1) == 0


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 4), st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=60))
def test_each_sequence_is_in_one_place_and_all_get_their_turn(rows, events):
    sequences, live = table(rows), []
    for kind, first, second in events:
        if kind < 2:
            live += add(sequences, first, deadline=second, priority=kind)
        elif kind == 2:
            sequences.join(first % 2, [0, 1], 0)
        elif live:
            (sequences.put_back if second else sequences.remove)(one := live[first % len(live)])
            live = [each for each in live if second or each is not one]
        placed = [*sequences.waiting, *(s for some in sequences.running.values() for s in some)]
        assert sorted(each.key for each in placed) == [each.key for each in live]
        assert all(len(some) <= rows for some in sequences.running.values())
    for _ in live:
        for worker in (0, 1):
            sequences.join(worker, [0, 1], 0)
            for sequence in sequences.running[worker][:1]:
                sequences.finish(sequence, 1)
    assert not sequences


def chat(sequences, blocks):
    sequences.add(sequence := Sequence(object(), 10, 100, None, list(range(blocks))))
    return sequence


def after_a_turn_on_worker_1():
    sequences = table(16)
    chat(sequences, 20)
    sequences.finish(*sequences.join(1, [0, 1], 0), 0)
    return sequences


def test_a_chats_next_turn_goes_to_the_worker_that_has_its_prefix():
    sequences = after_a_turn_on_worker_1()
    turn, (other,) = chat(sequences, 22), add(sequences, "other")
    assert sequences.join(0, [0, 1], 1) == [other]
    assert sequences.join(1, [0, 1], 1) == [turn]


def test_it_waits_for_that_worker_only_a_while_and_not_once_it_is_lost():
    sequences = after_a_turn_on_worker_1()
    turn = chat(sequences, 22)
    assert (sequences.join(0, [0, 1], 1), sequences.join(0, [0, 1], 3)) == ([], [turn])
    sequences = after_a_turn_on_worker_1()
    sequences.put_all_back(1)
    assert [chat(sequences, 22)] == sequences.join(0, [0, 1], 1)


def test_a_short_prefix_that_all_share_leaves_no_worker_idle():
    sequences = after_a_turn_on_worker_1()
    for _ in range(8):
        chat(sequences, 2)
    assert [len(sequences.join(worker, [0, 1], 1)) for worker in (1, 0)] == [4, 4]
