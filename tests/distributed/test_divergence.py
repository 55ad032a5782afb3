import pytest

from tests.support import diverging

CASES = pytest.mark.parametrize(('model', 'counts'), [({}, 1), (dict(synced=True), 2)])


@CASES
@pytest.mark.quick
def test_a_spike_on_one_rank_is_skipped_by_all_and_saved_by_that_rank(on_ranks, model, counts):
    saved = on_ranks(2, diverging.spike_on_one_rank, model=model, counts=counts)[0]
    assert saved == ['iter_14_rank1.step', 'iter_16_rank0.step']


@CASES
@pytest.mark.quick
def test_all_ranks_are_rewound_together(on_ranks, model, counts):
    on_ranks(2, diverging.divergence, model=model, counts=counts)


@pytest.mark.parametrize(
    ('model', 'counts', 'ddp'),
    [
        (dict(synced=True), 3, dict(gradient_as_bucket_view=True)),
        (dict(branchy=True), 1, dict(find_unused_parameters=True)),
        ({}, 1, dict(static_graph=True)),
    ],
)
def test_a_trial_of_one_ranks_spike_leaves_no_trace(on_ranks, model, counts, ddp):
    on_ranks(2, diverging.harmless_spike_on_one_rank, model=model, counts=counts, ddp=ddp)


def test_each_ranks_history_survives_a_resume(on_ranks):
    assert on_ranks(2, diverging.resumed_with_other_losses)[0] == [False, True]
