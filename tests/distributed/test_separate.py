"""A DDP for each part of a model. What each rank checks is in support/separate.py."""

import pytest

from tests.support import separate as jobs

SET_UPS = {
    'collectives': dict(style='alternating', every=2, counts=2, is_synced=True),
    'find_unused': dict(style='one_graph', ddp=dict(find_unused_parameters=True)),
    'two_backwards': dict(style='two_backwards', ddp=dict(gradient_as_bucket_view=True)),
    'broadcast_buffers': dict(style='two_backwards', ddp=dict(broadcast_buffers=True)),
    'penalty': dict(style='penalty'),
    'by_hand': dict(style='by_hand'),
}


def with_slow(quick, slow):
    return [*quick, *(pytest.param(one, marks=pytest.mark.slow) for one in slow)]


@pytest.mark.parametrize('set_up', ['collectives', 'find_unused', 'two_backwards'])
@pytest.mark.slow
def test_three_ranks_add_their_gradients_in_the_stock_order(on_ranks, set_up):
    on_ranks(3, jobs.healthy, **SET_UPS[set_up])


@pytest.mark.parametrize('set_up', with_slow(list(SET_UPS)[:1], list(SET_UPS)[1:]))
def test_faults_on_one_rank_are_undone_on_all(on_ranks, set_up):
    on_ranks(2, jobs.faults_on_one_rank, **SET_UPS[set_up])


@pytest.mark.slow
@pytest.mark.parametrize('set_up', ['collectives', 'find_unused'])
def test_a_run_resumes_exactly(on_ranks, set_up):
    on_ranks(2, jobs.resumes, **SET_UPS[set_up])


@pytest.mark.parametrize('size', with_slow([2], [1]))
def test_one_optimizer_is_retried_skipped_and_split(on_ranks, size):
    on_ranks(size, jobs.with_one_optimizer)


@pytest.mark.slow
def test_a_launcher_may_start_one_process_with_one_ddp(on_ranks):
    on_ranks(1, jobs.one_ddp_retries_a_backward)
