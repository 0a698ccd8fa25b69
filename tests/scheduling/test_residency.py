from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.app.scheduling.residency import (
    AddCopy,
    Evict,
    Holdings,
    IdleTokenizer,
    ModelDemand,
    crowded_out,
    next_action,
)
from tests.scheduling.test_properties import QUICK

BOTH = frozenset({0, 1})


def model(id, size=4, workers=BOTH, **demand):
    return ModelDemand(id, size, workers, **demand)


def worker(id, *held, loading=False):
    return Holdings(id, dict.fromkeys(held, 4), loading)


def test_with_no_limit_every_worker_gets_every_model_that_suits_it_the_awaited_first():
    models = [model(1), model(2, waiting_since=5), model(3, workers=frozenset({1}))]
    assert next_action(models, [worker(0)], None) == AddCopy(2, 0)
    assert next_action(models, [worker(0, 1, 2), worker(1, 1, 2)], None) == AddCopy(3, 1)
    assert next_action(models, [worker(0, 1, 2), worker(1, 1, loading=True)], None) is None


def test_with_a_limit_nothing_loads_unasked():
    assert next_action([model(1, rate=9)], [worker(0)], 8) is None


def test_a_first_copy_goes_where_nothing_need_be_evicted():
    models = [model(1), model(2), model(3), model(4, waiting_since=1)]
    assert next_action(models, [worker(0, 1, 2), worker(1, 3)], 8) == AddCopy(4, 1)


def test_the_model_that_is_asked_for_least_is_evicted():
    models = [model(1, rate=5), model(2, rate=0.1), model(3, waiting_since=1)]
    assert next_action(models, [worker(0, 1, 2)], 8) == Evict(2, 0)


def test_a_spare_copy_goes_before_any_last_one():
    models = [model(1, rate=50), model(2, rate=0.1), model(3, waiting_since=1)]
    assert next_action(models, [worker(0, 1, 2), worker(1, 1, loading=True)], 8) == Evict(1, 0)


def test_a_model_that_is_never_idle_gives_way_to_a_request_older_than_its_own():
    def beside(since):
        models = [model(1, rate=50, waiting_since=since), model(2, waiting_since=3)]
        return next_action(models, [worker(0, 1)], 4)

    assert (beside(2), beside(4)) == (None, Evict(1, 0))


def test_a_busy_model_spreads_but_only_at_the_cost_of_far_less_useful_ones():
    def beside(rate):
        models = [model(1, rate=100, work=0.9), model(2, rate=rate)]
        return next_action(models, [worker(0, 1), worker(1, 2)], 4)

    assert (beside(1), beside(40)) == (Evict(2, 1), None)
    assert next_action([model(1, rate=100, work=0.3)], [worker(0, 1), worker(1)], 4) is None


def test_a_worker_whose_models_have_grown_evicts():
    models = [model(1, rate=1), model(2, rate=2)]
    assert next_action(models, [Holdings(0, {1: 4, 2: 5})], 8) == Evict(1, 0)
    assert next_action(models, [Holdings(0, {2: 9})], 8) is None


LIMIT = 10
demands = st.lists(
    st.builds(
        ModelDemand,
        id=st.just(0),
        size=st.integers(1, LIMIT),
        workers=st.frozensets(st.integers(0, 2), min_size=1),
        waiting_since=st.sampled_from([inf, inf, 1, 2, 3, 4]),
        rate=st.sampled_from([0, 0.1, 1, 3, 50]),
        work=st.sampled_from([0, 0, 0.5, 1, 4]),
    ),
    min_size=1,
    max_size=9,
).map(lambda found: [each._replace(id=id) for id, each in enumerate(found)])


def settle(models, held, limit):
    """Carries the actions out, checking each, and fails if they never end."""
    for _ in range(300):
        action = next_action(models, [Holdings(*pair) for pair in enumerate(held)], limit)
        if action is None:
            return
        concerned, own = models[action.model], held[action.worker]
        if isinstance(action, AddCopy):
            assert action.worker in concerned.workers
            assert action.model not in own
            own[action.model] = concerned.size
            assert limit is None or sum(own.values()) <= limit
        else:
            del own[action.model]
            if concerned.waiting_since < inf and not is_held(concerned, held):
                older = [m for m in models if m.waiting_since < concerned.waiting_since]
                assert not all(is_held(m, held) for m in older)
    raise AssertionError("models are loaded and evicted for ever")


def is_held(model, held):
    return any(model.id in own for own in held)


@settings(QUICK, max_examples=200)
@given(demands, st.randoms(use_true_random=False))
def test_under_changing_demand_the_limit_holds_and_every_request_is_served(models, draw):
    held = [{}, {}, {}]
    for _ in range(3):
        settle(models, held, LIMIT)
        shuffled = draw.sample(models, len(models))
        models = [
            other._replace(id=own.id, size=own.size, workers=own.workers)
            for own, other in zip(models, shuffled, strict=True)
        ]
    # Each model that is served is asked for again at once, so none is ever idle.
    unserved = {each.id for each in models if each.waiting_since < inf}
    for now in range(10, 10 + len(models)):
        settle(models, held, LIMIT)
        served = {m.id for m in models if m.waiting_since < inf and is_held(m, held)}
        models = [m._replace(waiting_since=now) if m.id in served else m for m in models]
        unserved -= served
    assert not unserved


@settings(QUICK, max_examples=30)
@given(demands)
def test_with_no_limit_the_end_is_every_model_on_each_of_its_workers(models):
    held = [{}, {}, {}]
    settle(models, held, None)
    assert [set(own) for own in held] == [
        {each.id for each in models if id in each.workers} for id in range(3)
    ]


def test_idle_tokenizers_beyond_a_quarter_of_the_limit_go_the_least_asked_for_first():
    idle = [IdleTokenizer(1, 10, rate=3), IdleTokenizer(2, 10, rate=1), IdleTokenizer(3, 10, 2)]
    assert crowded_out(idle, 0, 120) == []
    assert crowded_out(idle, 0, 100) == [2]
    assert crowded_out(idle, 0, 40) == [2, 3]


def test_idle_tokenizers_give_way_to_an_awaited_model_unless_they_are_new():
    idle = [IdleTokenizer(1, 10, rate=0, may_go=False), IdleTokenizer(2, 10, rate=1)]
    assert crowded_out(idle, 80, 100) == []
    assert crowded_out(idle, 95, 100) == [2]
