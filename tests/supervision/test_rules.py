"""A model's life, one rule at a time, with no process and no clock."""

from math import inf

import pytest
from msgspec.structs import replace

from ortserve.app.formats.entry import Listing, ModelEntry, ServedModel
from ortserve.app.supervision.lifecycle.rules import (
    RETRY_SECONDS,
    TRIES_PER_LOAD,
    BringUp,
    BroughtUp,
    Facts,
    Failure,
    Life,
    Switch,
    Trigger,
    advance,
)

PIN = '{"version_policy": {"specific": {"versions": [1]}}}'
CONFIG = '{"max_batch_size": 4}'


def versions(*shares, owner=None):
    return [
        ModelEntry(name="m", folder="", load_spec=None, version=str(n), traffic=share, owner=owner)
        for n, share in enumerate(shares, 1)
    ]


class Model:
    """Holds the state and the facts, and ends each load as the test says."""

    def __init__(self, on_demand=False):
        self.life, self.facts = Life(Listing("m")), Facts(0, "first", on_demand=on_demand)
        self.step, self.ids = None, iter(range(1, 99))

    def take(self, event, **facts):
        self.facts = self.facts._replace(**facts)
        self.life, self.step = advance(self.life, event, self.facts)
        return self.step

    def on(self, cause, config=None, load_id=None, **facts):
        return self.take(Trigger(cause, config, load_id), **facts)

    def succeed(self, entries=None):
        entries = entries or self.step.entries or versions(None)
        listing = Listing("m", on_demand=True)
        if not self.step.lazily:
            fields = {"traits": None, "signature": None}
            served = [ServedModel(load_id=next(self.ids), entry=e, **fields) for e in entries]
            listing = Listing("m", served=served)
        return self.take(BroughtUp(self.step, listing, entries))

    def fail(self, entries=(), problem="broken", **how):
        return self.take(Failure(self.step, problem, tuple(entries), **how))

    @property
    def served(self):
        return {model.entry.version: model.load_id for model in self.life.listing.served}


def serving(entries=None, config=None, on_demand=False):
    model = Model(on_demand)
    model.on("load", config)
    model.succeed(entries)
    return model


def standing_by():
    model = Model(on_demand=True)
    model.on("found")
    model.succeed()
    return model


def test_the_start_reads_first_and_then_loads_what_it_read():
    model = Model()
    assert model.on("found").lazily
    model.succeed(entries := versions(None))
    assert model.on("start") == BringUp("start", None, entries=entries)


@pytest.mark.parametrize("causes", [["found"], ["found", "start"]])
def test_a_model_that_fails_at_the_start_is_unavailable_and_followed(causes):
    model = Model()
    for cause in causes:
        model.on(cause)
        model.fail() if cause == causes[-1] else model.succeed()
    assert model.life.listing.problem == "model 'm' is unavailable: broken"
    assert model.life.recovering and model.on("start") is None


def test_on_demand_only_a_request_loads_a_model():
    model = standing_by()
    assert model.on("start") is None
    assert model.on("watch", files="second").lazily
    model.succeed()
    assert model.on("demand") == BringUp("demand", None)


def test_a_request_for_a_served_model_loads_nothing():
    assert serving().on("demand") is None


def test_the_old_load_serves_until_the_new_one_is_up_and_is_then_retired():
    model = serving(on_demand=True)
    assert model.on("watch", files="second") == BringUp("watch", None)
    assert model.served == {"1": 1}
    assert (model.succeed(), model.served) == (Switch(frozenset({1})), {"1": 2})


@pytest.mark.parametrize("cause", ["load", "watch", "rewritten", "fault"])
def test_the_old_load_goes_on_when_a_reload_fails(cause):
    model = serving()
    model.on(cause, files="second")
    assert model.fail(versions(0.9, 0.1), version="2") is None
    assert (model.served, model.life.problem, model.life.failures) == ({"1": 1}, "broken", 1)


def test_files_that_have_been_tried_are_not_tried_again():
    model = serving()
    assert model.on("watch") is None
    model.on("watch", files="second")
    model.fail()
    assert model.on("watch", now=1e9) is None
    assert model.on("watch", files="third")


def test_a_problem_that_may_pass_is_tried_again_after_a_while():
    model = standing_by()
    model.on("demand")
    model.fail(may_pass=True)
    assert model.on("mend", now=RETRY_SECONDS - 1) is None
    assert model.on("mend", now=RETRY_SECONDS + 1) and model.life.retry_at == inf


def test_a_load_that_succeeds_clears_the_problem():
    model = standing_by()
    model.on("demand")
    model.fail(version="1")
    model.on("mend", files="second")
    model.succeed()
    life = model.life
    assert (life.problem, life.problem_version, life.recovering) == ("", "", False)
    assert not life.listing.problem


@pytest.mark.parametrize("cause", ["load", "watch"])
def test_a_new_model_that_fails_stays_unknown_to_the_ingresses(cause):
    model = Model()
    model.on(cause)
    assert (model.fail(), model.life.listing) == (None, Listing("m"))


def test_a_load_starts_afresh_while_its_files_change_but_not_for_ever():
    model = Model()
    model.on("load")
    for attempt in range(2, TRIES_PER_LOAD + 1):
        assert model.fail(versions(None), files_changed=True) == BringUp(
            "load", None, tries=attempt
        )
    assert (model.fail(files_changed=True), model.life.failures) == (None, 1)


def test_files_that_are_gone_unload_a_model_only_under_watch():
    assert serving().on("mend", files=None) == BringUp("mend", None)
    model = serving()
    assert (model.on("watch", files=None), model.served) == (Switch(frozenset({1})), {})


def test_an_unload_forgets_the_problem_and_the_config():
    model = serving(config=PIN)
    model.on("load", PIN)
    model.fail(may_pass=True)
    assert model.on("unload") == Switch(frozenset({1}))
    life = model.life
    assert (life.config, life.problem, life.retry_at, life.unloaded) == (None, "", inf, True)
    assert model.on("unload") is None and model.on("watch") is None


@pytest.mark.parametrize("cause", ["load", "fault"])
def test_a_config_lasts_until_the_files_change(cause):
    assert serving(config=CONFIG).on(cause).config == CONFIG
    assert serving(config=CONFIG).on(cause, files="second").config is None


def test_a_pin_outlasts_new_files_and_their_absence_but_not_a_load_request_for_them():
    model = serving(config=PIN)
    model.on("watch", files=None)
    assert model.on("watch", files="second").config == PIN
    model.succeed()
    assert model.on("load").config is None


def test_with_nothing_served_a_broken_canary_leaves_the_others_all_the_traffic():
    model = Model()
    model.on("load")
    step = model.fail(versions(0.6, 0.2, 0.2), version="3")
    assert [entry.traffic for entry in step.entries] == pytest.approx([0.75, 0.25])
    assert model.fail(step.entries, "another", version="2").entries == versions(1.0)
    model.succeed()
    life = model.life
    assert (model.served, life.problem, life.problem_version) == ({"1": 1}, "broken", "3")
    assert life.recovering and life.failures == 1


def test_a_config_outlasts_a_broken_canary():
    model = Model()
    model.on("load", CONFIG)
    model.fail(versions(0.9, 0.1), version="2")
    model.succeed()
    assert model.on("stale").config == CONFIG


def test_a_pipeline_whose_data_was_rewritten_is_loaded_again_with_its_config():
    assert serving(config=CONFIG).on("rewritten") == BringUp("rewritten", CONFIG)


@pytest.mark.parametrize("shares", [(0.9, 0.1), (None, None)])
def test_no_version_stands_in_for_a_broken_main_one(shares):
    model = standing_by()
    model.on("demand")
    assert model.fail(versions(*shares), version="1") == Switch(frozenset())
    assert model.life.listing.problem


def test_a_lost_load_is_loaded_again_for_a_request():
    assert serving().on("demand", lost=frozenset({1})) == BringUp("demand", None)


@pytest.mark.parametrize(
    ("entries", "lost", "left"),
    [
        (versions(0.9, 0.1), 2, {"1": 1}),
        (versions(None, None), 1, {"2": 2}),
        (versions(0.9, 0.1), 1, {}),
        (versions(None), 1, {}),
        ([replace(e, owner="pipeline") for e in versions(None, None)], 1, {}),
    ],
    ids=["canary", "one of two", "main", "only", "a pipeline's"],
)
def test_a_lost_version_that_cannot_be_loaded_takes_only_what_needs_it(entries, lost, left):
    model = serving(entries)
    model.on("fault", load_id=lost, lost=frozenset({lost}))
    assert lost in model.fail().retired
    assert (model.served, bool(model.life.listing.problem)) == (left, not left)
    assert model.life.recovering


@pytest.mark.parametrize("cause", ["fault", "crowded"])
def test_news_of_a_retired_load_changes_nothing(cause):
    model = serving()
    before = model.life
    assert (model.on(cause, load_id=7), model.life) == (None, before)


def test_a_model_on_which_ingresses_would_disagree_is_withdrawn_unless_it_reloads():
    model = serving()
    model.on("stale")
    assert (model.fail(), model.served) == (Switch(frozenset({1})), {})


def test_a_model_that_an_ingress_cannot_prepare_is_withdrawn():
    model = serving()
    assert model.take(Failure(None, "no tokenizer")) == Switch(frozenset({1}))
    assert model.life.listing.problem.endswith("no tokenizer")


def test_a_model_that_is_crowded_out_stands_by_for_its_next_request():
    model = serving(config=PIN, on_demand=True)
    assert model.on("crowded", load_id=1) == Switch(frozenset({1}))
    assert model.on("demand") == BringUp("demand", PIN)


def test_a_model_that_was_missing_at_the_start_is_followed_once_it_arrives():
    model = Model()
    assert model.on("awaited") is None and model.life.recovering
