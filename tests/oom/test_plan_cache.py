from mmoom.oom.plan import Plan
from mmoom.oom.plan_cache import Load, PlanCache
from mmoom.oom.planner import candidates
from mmoom.oom.stored_plans import as_data, from_data

SMALL, LARGE = Load.of([(100, 1)] * 2), Load.of([(100, 1), (400, 1)])
CROWDED = Load.of([(100, 1), (100, 600)])
EXACT = [Plan({'stem': 1}), Plan({'stem': 1}, on_device=0)]
PLANS = candidates(EXACT, 2)


def test_a_load_starts_from_what_lighter_ones_needed_and_not_from_heavier_ones():
    cache = PlanCache()
    cache.record(LARGE, PLANS[3])
    needed = [cache.needed(load) for load in (SMALL, CROWDED, Load.of([(900, 1)] * 2))]
    assert needed == [PLANS[0], PLANS[0], PLANS[3]]


def test_a_heavier_load_that_needs_less_lowers_the_lighter_ones():
    cache = PlanCache()
    cache.record(SMALL, PLANS[3])
    cache.record(LARGE, PLANS[1])
    assert cache.needed(SMALL) == PLANS[1]


def test_when_one_load_needs_less_the_others_are_due_for_a_try():
    cache = PlanCache()
    for load, level in ((CROWDED, 2), (LARGE, 3)):
        cache.record(load, PLANS[level])
    assert not cache.is_due(CROWDED)
    cache.record(LARGE, PLANS[0])
    assert cache.is_due(CROWDED) and from_data(as_data(EXACT, cache)) == (EXACT, cache)


def test_a_failure_on_a_lighter_load_puts_off_the_test_of_a_heavier_one():
    cache = PlanCache()
    cache.record(SMALL, PLANS[1])
    for _ in range(4):
        cache.record(LARGE, PLANS[3])
    assert cache.is_due(LARGE)
    cache.record(SMALL, PLANS[3])
    assert not cache.is_due(LARGE)


def test_a_lighter_plan_that_fits_only_some_batches_is_tried_ever_more_rarely():
    cache, failures = PlanCache(), 0
    cache.record(SMALL, PLANS[3])
    for _ in range(500):
        failures += cache.needed(SMALL) < PLANS[3]
        cache.record(SMALL, PLANS[2] if cache.is_due(SMALL) else PLANS[3])
    assert 3 < failures < 10
