"""Turns of generation beside batches, and as their model comes and goes."""

from math import inf
from unittest.mock import Mock

import pytest

from ortserve.app.scheduling.sequences import OPENING_SECONDS
from ortserve.app.supervision.dispatch.tickets import Client
from ortserve.app.supervision.dispatch.turns import Turns
from ortserve.workers.ipc.messages import Generate, Stepped
from tests.scheduling.rig import Rig, resnet


class TurnsRig(Rig):
    """Model 0 takes batches of one, and models 1 and 2 generate."""

    def __init__(self, rows=4, max_requests=None, encoder_seconds=0):
        super().__init__(mergeable=False)
        self.pipe, self.client, self.ids = Mock(), Client(Mock()), iter(range(1, 99))
        self.turns = Turns(self.scheduler, {0: self.pipe})
        for model in (1, 2):
            self.add_model(model, resnet)
            traits = Mock(rows=rows, step_seconds=1e-3, encoder_seconds=encoder_seconds)
            self.turns.add_model(model, traits, Mock(), max_requests)

    def submit(self, model=1, priority=0, first=True):
        id, open_by = next(self.ids), self.now + 60 if first else inf
        message = Generate(id, model, b"", id, priority, self.now + 60, open_by)
        self.turns.submit(self.client, message, None, self.now)
        return id

    def turn(self):
        """Runs the next one, and returns its model."""
        self.pipe.reset_mock()
        self.turns.decide(self.now)
        if not self.pipe.send_now.called:
            return None
        (step,) = self.pipe.send_now.call_args.args
        counts = [(1, False)] * len(step.sequences)
        self.turns.stepped(Mock(), Stepped(step.batch_id, counts, 0.02, 1e-3))
        return step.load_id

    def rejections(self):
        sent = (call.args[0].rejection for call in self.client.pipe.send.call_args_list)
        return {each.ids[0]: each.kind for each in sent}


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr("ortserve.app.supervision.dispatch.turns.monotonic", lambda: 100.0)
    return TurnsRig()


@pytest.mark.parametrize(("alone", "seconds"), [(False, 0.025), (True, 0.05)])
def test_a_turn_is_longer_where_it_delays_no_other_model(rig, alone, seconds):
    if alone:
        rig.scheduler.displace(0, 0)
        rig.scheduler.displace(2, 0)
    rig.submit()
    rig.turn()
    assert rig.pipe.send_now.call_args.args[0].seconds == seconds


def test_a_turn_that_opens_a_sequence_is_awaited_until_that_sequences_deadline(rig):
    def awaited():
        rig.turns.decide(rig.now)
        batch, _ = rig.scheduler.flights.oldest(0)
        (job,) = batch.jobs
        until = job.payload.awaited_until(job.deadline)
        rig.turns.stepped(Mock(), Stepped(batch.id, [(1, False)], 0.02, 1e-3))
        return until - rig.now

    rig.submit()
    assert awaited() == 60
    assert awaited() < 1


@pytest.mark.parametrize(("has_source", "seconds"), [(False, 30), (True, 3000)])
def test_a_long_text_to_write_does_not_excuse_a_worker_that_hangs(rig, has_source, seconds):
    message = Generate(1, 1, b"", 1, 0, rig.now + 3000, rig.now + 30, has_source=has_source)
    rig.turns.submit(rig.client, message, None, rig.now)
    rig.turns.decide(rig.now)
    (job,) = rig.scheduler.flights.oldest(0)[0].jobs
    assert job.payload.awaited_until(job.deadline) == rig.now + seconds


def test_a_stall_waits_only_for_what_it_would_make_late_and_came_before_it(rig):
    def may_stall(seconds=1):
        return rig.scheduler.may_stall(0, seconds, rig.now)

    (patient,) = rig.queue(timeout=30)
    assert may_stall()
    rig.scheduler.cancel(patient)
    (earlier,) = rig.queue(timeout=0.5)
    assert may_stall(0.1) and not may_stall()
    rig.now += 0.01
    assert rig.offer(timeout=0.5) and not rig.offer(timeout=5)
    rig.queue(timeout=0.6)
    assert not may_stall()
    rig.scheduler.cancel(earlier)
    assert may_stall()
    assert not rig.offer(timeout=0.5)


def test_the_very_first_opening_waits_for_what_its_encoder_would_make_late():
    rig = TurnsRig(encoder_seconds=1)
    rig.queue(timeout=0.5)
    rig.submit()
    assert rig.turn() is None and rig.offer(timeout=0.5)


def test_another_models_turns_do_not_cost_an_opening_its_place_in_line(rig):
    rig.submit(model=2)
    assert rig.turn() == 2
    (earlier,) = rig.queue(timeout=OPENING_SECONDS / 2)
    rig.submit(model=1)
    assert [rig.turn(), rig.turn()] == [2, 2]
    rig.now += 1e-3
    rig.scheduler.cancel(earlier)
    rig.queue(timeout=OPENING_SECONDS / 2)
    assert rig.turn() == 1


def test_an_opening_whose_model_is_evicted_has_no_request_refused(rig):
    rig.queue(timeout=OPENING_SECONDS / 2)
    rig.submit()
    assert rig.turn() is None and rig.offer(timeout=OPENING_SECONDS / 2)
    rig.scheduler.displace(1, 0)
    assert rig.turn() is None and not rig.offer(timeout=OPENING_SECONDS / 2)


def test_only_a_request_that_has_had_nothing_is_handled_again_after_a_reload(rig):
    begun = rig.submit()
    rig.turn()
    new, later_window = rig.submit(), rig.submit(first=False)
    rig.turns.remove_model(1)
    assert rig.rejections() == {begun: "unavailable", new: "reloading", later_window: "unavailable"}


@pytest.mark.parametrize(
    ("hangs_up", "tokens", "kind"),
    [(True, 0, "cancelled"), (False, 0, "reloading"), (False, 1, "unavailable")],
)
def test_a_sequence_given_up_during_its_first_turn_ends_for_its_own_reason(
    rig, hangs_up, tokens, kind
):
    id = rig.submit()
    rig.turns.decide(rig.now)
    (step,) = rig.pipe.send_now.call_args.args
    rig.turns.cancel(rig.client, [id]) if hangs_up else rig.turns.remove_model(1)
    assert rig.rejections() == {}
    rig.turns.stepped(Mock(), Stepped(step.batch_id, [(tokens, False)], 0.02, 1e-3))
    assert rig.rejections() == {id: kind}


def test_a_full_queue_refuses_new_requests_that_are_no_more_urgent():
    rig = TurnsRig(rows=1, max_requests=1)
    rig.submit()
    rig.turn()
    _, refused, *_ = rig.submit(), rig.submit(), rig.submit(priority=-1), rig.submit(first=False)
    assert rig.rejections() == {refused: "refused"}
