from mmoom.oom.plan_cache import Load, PlanCache

SMALL, LARGE = Load.of([(100, 1)] * 2), Load.of([(100, 1), (400, 1)])
CROWDED = Load.of([(100, 1), (100, 600)])


def test_a_load_starts_from_what_lighter_ones_needed_and_not_from_heavier_ones():
    book = PlanCache()
    book.record(LARGE, 3)
    assert [book.needed(load) for load in (SMALL, CROWDED, Load.of([(900, 1)] * 2))] == [0, 0, 3]


def test_a_heavier_load_that_needs_less_lowers_the_lighter_ones():
    book = PlanCache()
    book.record(SMALL, 3)
    book.record(LARGE, 1)
    assert book.needed(SMALL) == 1


def test_when_one_load_needs_less_the_others_are_due_for_a_try():
    book = PlanCache()
    for load, level in ((CROWDED, 2), (LARGE, 3)):
        book.record(load, level)
    assert not book.is_due(CROWDED)
    book.record(LARGE, 0)
    assert book.is_due(CROWDED) and PlanCache(book.rows()).is_due(CROWDED)
