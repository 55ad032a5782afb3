import pytest

from mmoom.oom.planner import candidates, level_of, next_level

# Levels 1 and 2 are bit-exact, 3 runs in chunks, and 4 to 7 split.
EXACT = [{'stem': 1}, {'stem': 1, 'neck': 1}, {'stem': 2, 'neck': 1}]
PLANS = candidates(EXACT, 4)


def levels_tried(known, is_due=False, found_garbage=False):
    failed = []
    while (level := next_level(PLANS, known, is_due, failed, found_garbage)) is not None:
        failed.append(level)
    return failed


def test_exact_plans_come_first_and_then_ever_more_parts():
    assert [(plan.parts, plan.early) for plan in PLANS] == [
        *[(1, False)] * 4,
        *[(2, False), (3, False), (4, False), (4, True)],
    ]
    assert all(lighter < heavier for lighter, heavier in zip(PLANS, PLANS[1:]))


def test_the_search_starts_at_the_known_plan_and_ends_after_the_last():
    assert levels_tried(1) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(('known', 'found_garbage'), [(0, True), (2, False), (7, False)])
def test_the_known_plan_is_repeated_after_garbage_or_before_exactness_is_lost(known, found_garbage):
    assert levels_tried(known, found_garbage=found_garbage) == [known, *range(known, 8)]


def test_when_it_is_due_the_stock_step_and_the_next_lighter_plan_go_first():
    assert levels_tried(5, is_due=True) == [0, 4, 5, 5, 6, 7]


def test_a_plan_keeps_its_meaning_among_other_candidates():
    with_one_more = candidates([{'head': 1}, *EXACT], 8)
    assert with_one_more[level_of(PLANS[5], with_one_more)].parts == 3
    assert level_of(candidates(EXACT, 16)[-2], PLANS) == len(PLANS) - 1
