"""Real processes, on gloo or NCCL. What each rank checks is in support/distributed.py."""

import pytest
import torch

from tests.support import bad_data, card, plain, zoo
from tests.support import distributed as jobs

PLAIN, SYNCED, BRANCHY = {}, dict(synced=True), dict(branchy=True)
SET_UPS = {
    'default': dict(model=PLAIN),
    'collectives': dict(model=SYNCED),
    'accumulation': dict(model=SYNCED, counts=2),
    'broadcast_buffers': dict(model=SYNCED, ddp=dict(broadcast_buffers=True), counts=2),
    'find_unused': dict(model=BRANCHY, ddp=dict(find_unused_parameters=True), counts=2),
    'static_graph': dict(model=SYNCED, ddp=dict(static_graph=True)),
    'bucket_views': dict(model=PLAIN, ddp=dict(gradient_as_bucket_view=True), counts=2),
}
# Buckets of about two blocks, so that the blocks' order decides when one is sent.
BUCKETS = dict(bucket_cap_mb=0.004)
ERRATIC = {
    'erratic': dict(model=dict(erratic=True), ddp=BUCKETS),
    'erratic_find_unused': dict(
        model=dict(erratic=True, branchy=True), ddp=dict(BUCKETS, find_unused_parameters=True)
    ),
}
each_set_up = pytest.mark.parametrize('set_up', SET_UPS)
NOTICES_A_DEATH = pytest.mark.only_on(
    'cpu', 'simulated', reason='inside a collective, NCCL leaves a dead rank to the launcher'
)


@pytest.fixture
def needs_mmdet():
    zoo.shipped_config('mmdet', '')


@each_set_up
def test_a_healthy_run_is_bit_identical(on_ranks, set_up):
    on_ranks(3, jobs.healthy, **SET_UPS[set_up])


@each_set_up
@pytest.mark.quick
def test_a_nan_on_one_rank_is_skipped_by_all(on_ranks, set_up):
    on_ranks(2, jobs.nan_on_one_rank, bad=(0, 3, 4), **SET_UPS[set_up])


@each_set_up
@pytest.mark.parametrize(
    ('module', 'backward', 'at'),
    [
        pytest.param('data_preprocessor', False, (1, 5), marks=pytest.mark.slow),
        ('backbone.2.0', False, (0, 3)),
        pytest.param('backbone.2.0', True, (0, 5), marks=pytest.mark.quick),
        pytest.param('backbone.2.0', True, (1, 3), marks=pytest.mark.slow),
    ],
)
def test_out_of_memory_on_one_rank_is_retried_by_all(on_ranks, set_up, module, backward, at):
    arguments = dict(module=module, backward=backward, at=at, **SET_UPS[set_up])
    on_ranks(2, jobs.out_of_memory_on_one_rank, **arguments)


@pytest.mark.toolbox
@pytest.mark.parametrize('size', [pytest.param(2, marks=pytest.mark.quick), 3])
def test_rtmdet_skips_a_nan_image_on_one_rank(on_ranks, needs_mmdet, size):
    on_ranks(size, jobs.nan_on_one_rank, model='rtmdet', counts=2, bad=(3,))


@pytest.mark.toolbox
@pytest.mark.parametrize(('size', 'backward'), [(2, False), (2, True), (3, True)])
def test_rtmdet_survives_out_of_memory_on_one_rank(on_ranks, needs_mmdet, size, backward):
    place = dict(model='rtmdet', module='backbone.stage3')
    on_ranks(size, jobs.out_of_memory_on_one_rank, backward=backward, at=(1, 3), **place)


@pytest.mark.toolbox
def test_that_failure_in_backward_comes_after_some_buckets_were_sent(on_ranks, needs_mmdet):
    place = dict(model='rtmdet', module='backbone.stage3')
    (before, in_all), _ = on_ranks(2, jobs.buckets_sent_before_a_failure, **place)
    assert 0 < before < in_all


@pytest.mark.parametrize('model', ['yolox', 'detr'])
def test_batch_resizes_and_matchers_that_raise_leave_no_rank_behind(on_ranks, needs_mmdet, model):
    on_ranks(2, jobs.nan_on_one_rank, model=model, bad=(1,))
    on_ranks(2, jobs.out_of_memory_on_one_rank, model=model, module='neck', backward=False, at=(1,))


@pytest.mark.parametrize(('share', 'splits'), [(0.75, False), (0.3, True)])
@pytest.mark.quick
def test_all_ranks_use_the_plan_of_the_one_that_is_short(on_ranks, share, splits):
    first, second = on_ranks(2, jobs.one_rank_is_capped, model=SYNCED, share=share)
    assert first == second and (first[-1]['parts'] > 1) == splits


@pytest.mark.parametrize(('ddp', 'counts'), [({}, 1), (dict(gradient_as_bucket_view=True), 2)])
def test_ranks_correct_a_provisional_normaliser_before_they_average(on_ranks, ddp, counts):
    for forwards in on_ranks(2, jobs.split_with_a_shared_normaliser, ddp=ddp, counts=counts):
        assert forwards[1:3] == [5, 5] and forwards[3] > 10


@pytest.mark.parametrize(
    ('size', 'set_up'),
    [
        (2, 'find_unused'),
        pytest.param(2, 'erratic', marks=pytest.mark.slow),
        pytest.param(3, 'erratic_find_unused', marks=pytest.mark.slow),
        pytest.param(2, 'static_graph', marks=pytest.mark.slow),
        pytest.param(3, 'accumulation', marks=pytest.mark.slow),
    ],
)
def test_a_soak_with_random_faults_ends_with_identical_ranks(on_ranks, size, set_up):
    arguments = {'ddp': None, 'counts': 1, **{**SET_UPS, **ERRATIC}[set_up]}
    if set_up == 'find_unused' and torch.__version__ < '2.2':
        arguments['counts'] = 1  # stock DDP there forgets what a window's earlier batches used
    on_ranks(size, jobs.soak, **arguments)


@pytest.mark.parametrize(
    ('model', 'collectives'),
    [(dict(synced=True), 4), pytest.param(dict(sync_bn=True), 8, marks=card.needs_cuda)],
)
@pytest.mark.quick
def test_one_vote_covers_the_collectives_that_the_last_step_made(on_ranks, model, collectives):
    first, second = on_ranks(2, jobs.votes_in_each_step, model=model)
    assert first == second and first[0] > collectives
    assert first[-1] <= 4  # before each of DDP's two buckets, after backward, and at the end


@card.needs_cuda
@pytest.mark.parametrize('backward', [False, True])
@pytest.mark.quick
def test_sync_batch_norm_survives_faults_on_one_rank(on_ranks, backward):
    set_up = dict(model=dict(sync_bn=True), ddp=dict(bucket_cap_mb=25))
    on_ranks(2, jobs.nan_on_one_rank, bad=(0, 5), **set_up)
    place = dict(module='backbone.2.0', backward=backward, at=(0, 5))
    on_ranks(2, jobs.out_of_memory_on_one_rank, **place, **set_up)


@pytest.mark.parametrize('kind', ['second_forward', 'dataclass', 'unfrozen'])
def test_promises_never_span_a_bucket_in_unusual_models(on_ranks, kind):
    on_ranks(2, plain.fails_between_buckets, kind=kind)


def test_an_error_that_a_failed_ranks_zeros_caused_does_not_end_the_run(on_ranks):
    assert on_ranks(2, jobs.zeros_raise_on_the_healthy_rank) == [1, 0]


@pytest.mark.parametrize('counts', [1, 2])
@pytest.mark.quick
def test_a_bad_label_on_one_rank_costs_only_its_sample(on_ranks, counts):
    assert on_ranks(2, bad_data.label_on_one_rank, counts=counts) == [[(1, 1), (4, 0)]] * 2


@pytest.mark.parametrize(
    ('model', 'gathers'), [({}, False), (dict(synced=True), False), ({}, True)]
)
def test_non_finite_samples_cost_only_themselves(on_ranks, model, gathers):
    on_ranks(2, bad_data.non_finite_samples_on_both_ranks, model=model, gathers=gathers)


def test_a_fault_of_one_rank_itself_blames_no_sample(on_ranks):
    on_ranks(2, bad_data.a_fault_of_one_rank_itself)


def test_damaged_files_on_one_rank_are_left_out_and_named_by_all(on_ranks):
    assert on_ranks(2, bad_data.damaged_files_on_one_rank) == [[['5.png', '7.png'], ['8.png']]] * 2


def test_a_fault_that_stays_on_one_rank_stops_all(on_ranks):
    first, second = on_ranks(2, bad_data.labels_that_stay_bad)
    assert first == second and '(rank 1) has the label 7' in first


@pytest.mark.only_on('cpu', reason='on a device, a label out of range is an assert')
def test_a_complaint_under_guard_is_answered_by_all_ranks_together(on_ranks):
    on_ranks(2, bad_data.complaints_under_guard)


def test_a_sharded_optimizer_works_and_is_saved_by_all_ranks_together(on_ranks):
    on_ranks(2, jobs.sharded_optimizer_stops_together)


@pytest.mark.quick
def test_validation_splits_on_one_rank_alone(on_ranks):
    assert on_ranks(2, jobs.validation_on_one_full_rank)[0] == list(range(15))


def test_a_leak_on_one_rank_is_in_rank_zeros_log(on_ranks):
    log, holders = on_ranks(2, jobs.leak_on_one_rank)
    assert 'head.history' in holders[0]
    assert any('rank 1' in line and 'head.history' in line for line in log.lower().splitlines())


@pytest.mark.parametrize('backward', [False, True])
def test_an_ordinary_error_ends_every_rank_with_its_cause(on_ranks, backward):
    first, second, third = on_ranks(3, jobs.ordinary_error, backward=backward)
    assert second == "KeyError('boom')"
    assert first == third == """TrainingStopped("rank 1 failed: KeyError: 'boom' [error/stop]")"""


@pytest.mark.parametrize(
    ('change', 'words'), [('with_hook', 'communication hook'), ('unwrapped', 'not in Networked')]
)
def test_what_cannot_be_kept_in_step_is_refused(on_ranks, change, words):
    assert all(words in message for message in on_ranks(2, jobs.refusal, change=change))


def test_uneven_collectives_are_an_error_and_not_a_hang(on_ranks):
    messages = on_ranks(2, jobs.uneven_collectives, expect=2)
    assert all('different collective calls' in message for message in messages)


@pytest.mark.slow
def test_a_stuck_rank_ends_the_others(on_ranks):
    assert 'lost contact with another rank' in on_ranks(2, jobs.a_rank_is_stuck, expect=1)[0]


@pytest.mark.parametrize(
    'module',
    [
        pytest.param('backbone.0.0', marks=pytest.mark.slow),
        pytest.param('backbone.2.0', marks=NOTICES_A_DEATH),
    ],
    ids=['before_a_vote', 'between_promised_collectives'],
)
def test_a_dead_rank_ends_the_others(on_ranks, module):
    (message,) = on_ranks(2, jobs.a_rank_dies, module=module, expect=1)
    assert 'lost contact with another rank' in message


@pytest.mark.quick
def test_a_plain_loop_is_guarded_under_ddp(on_ranks):
    for state in on_ranks(2, plain.under_ddp):
        assert state['skips']['total'] == 1
        assert state['plans']['counters'] == dict(recomputed_batches=5)


def test_a_parameter_that_goes_unused_is_named_on_every_rank(on_ranks):
    for message in on_ranks(3, jobs.a_parameter_goes_unused, expect=3):
        assert 'such as branch.weight, got no gradient on rank 2' in message


def test_a_rank_that_cannot_finish_its_round_raises_its_own_error_at_once(on_ranks):
    assert on_ranks(2, jobs.the_device_is_ruined, expect=1) == ["'device-side assert'"]


def test_a_split_averages_a_parameter_that_its_last_part_leaves_unused(on_ranks):
    on_ranks(2, jobs.a_branch_that_only_an_early_part_takes)
