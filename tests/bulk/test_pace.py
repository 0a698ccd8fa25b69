import pytest

from ortserve.app.bulk.pace import Pace


def settle(pace, rate, answer_bytes=8):
    for _ in range(20):
        rows = pace.limit.rows
        pace.observe(rows, 3 * rows, 3 * rows / rate, rows * answer_bytes)
    return pace.limit.rows


@pytest.mark.parametrize("rate", [20, 300, 10_000])
def test_the_work_in_flight_settles_between_one_and_two_seconds(rate):
    assert 0.85 <= 3 * settle(Pace(3, 2), rate) / rate <= 2


def test_windows_shrink_when_the_model_slows():
    pace = Pace(3, 2)
    settle(pace, 10_000)
    assert 3 * settle(pace, 100) / 100 <= 2


def test_slow_rows_still_reach_every_worker():
    assert 3 * settle(Pace(3, 16), rate=0.5) >= 16


def test_large_answers_bound_a_window():
    pace = Pace(3, 2)
    assert settle(pace, 1e6, answer_bytes=1 << 20) << 20 <= pace.limit.bytes
