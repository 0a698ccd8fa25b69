"""Faults that a card, its driver or a library might have, for host memory to show."""

from ortserve.workers import faults


def inject(name):
    assert name == "broken"
    faults.device_works = lambda: False
