import pytest

from mmoom.oom.plan import Plan
from mmoom.oom.planner import candidates, first_fitting, level_of, next_level, opening_levels

# Levels 1 and 2 are bit-exact, 3 runs in chunks, and 4 to 7 split. Level 5, with 3 parts of 4
# samples, needs as much memory as level 4, so only a stored plan leads there.
EXACT = list(map(Plan, [{'stem': 1}, {'stem': 1, 'neck': 1}, {'stem': 2, 'neck': 1}]))
PLANS = candidates(EXACT, 4)


def levels_tried(known, is_due=False, found_garbage=False, plans=PLANS):
    failed, opening = [], opening_levels(plans, known, 0 if is_due else known)
    while (level := next_level(plans, opening, failed, found_garbage)) is not None:
        failed.append(level)
    return failed


def test_exact_plans_come_first_and_then_ever_more_parts():
    assert [(plan.parts, plan.early) for plan in PLANS] == [
        *[(1, False)] * 4,
        *[(2, False), (3, False), (4, False), (4, True)],
    ]
    assert all(lighter < heavier for lighter, heavier in zip(PLANS, PLANS[1:]))


def test_the_search_starts_at_the_known_plan_and_ends_after_the_last():
    assert levels_tried(1) == [1, 2, 2, 3, 4, 6, 7]


@pytest.mark.parametrize(('known', 'found_garbage'), [(0, True), (3, False), (7, False)])
def test_the_known_plan_is_repeated_after_garbage_or_before_exactness_is_lost(known, found_garbage):
    later = [level for level in range(known, 8) if level != 5]
    assert levels_tried(known, found_garbage=found_garbage) == [known, *later]


@pytest.mark.parametrize('known', [0, 1, 2])
def test_it_takes_three_failures_to_lose_exactness(known):
    assert levels_tried(known)[:4] == [known, min(known + 1, 2), 2, 3]


def test_when_it_is_due_the_stock_step_and_the_next_lighter_plan_go_first():
    assert levels_tried(5, is_due=True) == [0, 4, 5, 5, 6, 7]
    assert levels_tried(6, is_due=True) == [0, 4, 6, 6, 7]


def test_a_plan_keeps_its_meaning_among_other_candidates():
    with_one_more = candidates([Plan({'head': 1}), *EXACT], 8)
    assert with_one_more[level_of(PLANS[5], with_one_more)].parts == 3
    assert level_of(candidates(EXACT, 16)[-2], PLANS) == len(PLANS) - 1


@pytest.mark.parametrize(
    ('size', 'counts'),
    [(8, [2, 3, 4, 8]), (10, [2, 3, 4, 5, 10]), (21, [2, 3, 4, 5, 6, 7, 11, 21])],
)
def test_each_size_of_part_gets_the_fewest_parts(size, counts):
    plans = candidates([], size)
    tried = sorted(set(levels_tried(0, plans=plans)))
    assert [plans[level].parts for level in tried[1:-1]] == counts


def test_a_shortage_that_is_known_to_last_gets_no_second_try():
    assert next_level(PLANS, [2], [2], found_garbage=False, may_go_on=True) == 3


@pytest.mark.parametrize(
    ('start', 'first_that_fits', 'level'), [(0, 1, 1), (0, 6, 2), (3, 6, 3), (4, 6, 6)]
)
def test_an_estimate_passes_over_plans_but_never_over_the_last_of_a_kind(
    start, first_that_fits, level
):
    fits = [index >= first_that_fits for index in range(len(PLANS))]
    assert first_fitting(PLANS, fits, start) == level


def test_no_lighter_plan_is_tested_while_none_is_expected_to_fit():
    assert opening_levels(PLANS, 2, lightest=2) == opening_levels(PLANS, 2, lightest=3) == [2]


def test_a_split_that_is_exact_recomputes_a_little_before_it_doubles_the_passes():
    splits = [plan for plan in candidates(EXACT, 6, splits_exactly=True) if plan.parts > 1]
    assert [(plan.parts, plan.depth) for plan in splits] == [
        *[(2, 0), (3, 0), (3, 1), (4, 0)],
        *[(6, 0), (6, 3), (6, 2)],
    ]


@pytest.mark.parametrize('splits_exactly', [False, True])
def test_the_last_resort_has_no_chunks_since_they_save_nothing_on_one_sample(splits_exactly):
    exact = [EXACT[0], Plan(on_device=0), EXACT[2], Plan(EXACT[2].recompute, on_device=0)]
    plans = candidates(exact, 4, splits_exactly)
    assert plans[-1] == Plan(parts=4, early=True, depth=2, on_device=0)
    assert all(lighter < heavier for lighter, heavier in zip(plans, plans[1:]))
