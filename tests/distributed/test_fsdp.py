"""FSDP2 in all its set-ups. The contract suite has the plain one, in each trainer."""

import pytest

from tests.support import sharded as jobs

pytestmark = jobs.needs_fsdp2


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


each_setup = pytest.mark.parametrize(
    'size, setup',
    [
        (2, 'no_sync'),
        slow(2, 'stays_gathered'),
        slow(2, 'bfloat16'),
        slow(2, 'offloaded'),
        slow(2, 'no_root'),
        slow(2, 'replicated'),
        slow(1, 'no_sync'),
        slow(4, 'replicated'),
        slow(4, 'resharded_to_fewer'),
    ],
)


@each_setup
def test_a_healthy_run_is_bit_identical(on_ranks, size, setup):
    on_ranks(size, jobs.healthy, setup=setup)


@each_setup
def test_one_ranks_faults_leave_no_trace_in_any_phase(on_ranks, size, setup):
    on_ranks(size, jobs.faults_in_every_phase, setup=setup)


@pytest.mark.slow
@pytest.mark.parametrize('setup, during', [('bfloat16', 0), ('no_sync', 2), ('replicated', 1)])
def test_any_allocation_may_fail(on_ranks, setup, during):
    counts = on_ranks(2, jobs.each_allocation_fails_once, setup=setup, during=during, stride=7)
    assert min(counts) > 50


@pytest.mark.parametrize(
    'setup, blocks, on_device',
    [
        slow('plain', ['blocks.0', 'blocks.1.norm'], None),
        ('no_sync', ['blocks'], None),
        slow('bfloat16', ['blocks.1'], 0),
    ],
)
def test_recomputing_and_offloading_are_exact(on_ranks, setup, blocks, on_device):
    on_ranks(2, jobs.a_plan_is_exact, setup=setup, blocks=blocks, on_device=on_device)


@pytest.mark.only_on('cpu', reason='the limits are shares of what a meter of tensors has seen')
@pytest.mark.parametrize(
    'setup, share, action', [('plain', 0.85, 'recompute'), slow('no_sync', 0.45, 'split')]
)
def test_all_ranks_follow_the_plan_that_one_needs(on_ranks, setup, share, action):
    on_ranks(2, jobs.a_full_rank_is_rescued, setup=setup, share=share, action=action)


def test_the_bad_sample_is_found_though_its_nan_reaches_every_shard(on_ranks):
    assert on_ranks(2, jobs.a_bad_sample_is_left_out)[0] == [(1, 'sample 2 of the batch')]


@pytest.mark.parametrize(
    'job',
    [
        jobs.an_error_from_a_nan_is_a_skip,
        jobs.the_loop_goes_on_after_a_bug,
        slow(jobs.a_harmless_spike_trains),
        slow(jobs.one_ruined_shard_is_rewound),
        jobs.the_scaler_drops_an_update_on_all_ranks,
        slow(jobs.fsdps_own_set_up_runs_out_of_memory),
        slow(jobs.a_sharded_teachers_update_is_undone),
        slow(jobs.a_transport_of_its_own_has_votes),
    ],
)
def test_the_weights_are_those_of_the_reference(on_ranks, job):
    on_ranks(2, job)


def test_each_rank_counts_and_checks_its_own_shard(on_ranks):
    assert on_ranks(2, jobs.shards_are_counted_and_checked) == [(4 * 7 * 4,) * 2] * 2


def test_a_step_has_a_vote_for_each_collective_and_one_at_its_end(on_ranks):
    # Three blocks are gathered twice and the root once, and all four are reduced.
    assert on_ranks(2, jobs.votes_in_a_healthy_step) == [7 + 4 + 1] * 2


@pytest.mark.parametrize(
    'kind, named',
    [
        ('FSDP1', 'FullyShardedDataParallel (FSDP1)'),
        ('tensor', 'tensor parallelism'),
        ('tensor and fully_shard', 'tensor or expert parallelism'),
        ('pipeline', 'pipeline parallelism'),
        ('with DDP', 'both DistributedDataParallel and fully_shard'),
        ('another torch', 'FSDPState._reset_iter_state'),
    ],
)
def test_what_cannot_be_guarded_is_refused_by_name(on_ranks, kind, named):
    assert all(named in message for message in on_ranks(2, jobs.refusal, kind=kind))


def test_ranks_that_reduce_different_parameters_stop_unless_fsdp_fills_them_in(on_ranks):
    assert on_ranks(2, jobs.ranks_use_different_parameters, sends_zeros=True) == [None, None]
    # With `expect`, these ranks are not used again.
    messages = on_ranks(2, jobs.ranks_use_different_parameters, expect=2, sends_zeros=False)
    assert all('different collective calls' in message for message in messages)
