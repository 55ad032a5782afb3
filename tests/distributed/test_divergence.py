import pytest

from tests.support import diverging

CASES = pytest.mark.parametrize(('model', 'counts'), [({}, 1), (dict(synced=True), 2)])


@CASES
def test_a_spike_on_one_rank_is_skipped_by_all_and_saved_by_that_rank(on_ranks, model, counts):
    saved = on_ranks(2, diverging.spike_on_one_rank, model=model, counts=counts)[0]
    assert saved == ['iter_14_rank1.step', 'iter_16_rank0.step']


@CASES
def test_all_ranks_are_rewound_together(on_ranks, model, counts):
    on_ranks(2, diverging.divergence, model=model, counts=counts)
