"""One rank's fault ends in a common rescue, wherever in DDP's round it comes."""

import inspect

import pytest
from torch.nn.parallel import DistributedDataParallel

from mmoom.distributed import voting
from mmoom.step.recipe import Status
from tests.support import rounds

SET_UPS = {
    'default': {},
    'accumulation': dict(counts=2),
    'find_unused': dict(ddp=dict(find_unused_parameters=True)),
    'static_graph': dict(ddp=dict(static_graph=True)),
    'bucket_views': dict(ddp=dict(gradient_as_bucket_view=True), counts=2),
}
needs_sparse = pytest.mark.only_on('cpu', reason='only gloo on the CPU sums sparse tensors')


@pytest.mark.parametrize('set_up', SET_UPS)
@pytest.mark.parametrize(
    'at', [(0, 4), pytest.param((1, 4), marks=pytest.mark.slow), (3, 4)], ids=str
)
def test_a_fault_after_the_last_bucket_is_retried_by_all(on_ranks, set_up, at):
    on_ranks(2, rounds.fails_after_the_last_bucket, at=at, rank=1, **SET_UPS[set_up])


@pytest.mark.parametrize(('rank', 'synced'), [(None, False), (0, True)])
def test_so_is_one_that_ends_every_ranks_backward_there(on_ranks, rank, synced):
    on_ranks(2, rounds.fails_after_the_last_bucket, at=(2, 4), rank=rank, synced=synced)


@needs_sparse
@pytest.mark.parametrize('fault', ['nan', 'forward', 'backward', 'late'])
@pytest.mark.parametrize(
    'set_up',
    [
        dict(at=(0, 4)),
        dict(at=(3, 4), counts=2, bags=True),
        dict(SET_UPS['find_unused'], at=(3, 4), counts=2),
        dict(at=(4, 5), synced=True),
    ],
    ids=['default', 'accumulation', 'find_unused', 'collectives'],
)
def test_sparse_gradients_survive_a_fault_on_one_rank(on_ranks, fault, set_up):
    on_ranks(2, rounds.sparse_gradients, fault=fault, **set_up)


def test_skipping_unused_buckets_is_refused_by_name(on_ranks):
    option = 'skip_all_reduce_unused_params'
    if option not in inspect.signature(DistributedDataParallel.__init__).parameters:
        pytest.skip('this torch has no such option')
    assert all(option in message for message in on_ranks(2, rounds.skipping_unused_buckets))


@pytest.mark.quick
def test_a_ballot_carries_every_status_below_its_bound(on_ranks):
    statuses = [*map(int, Status), 8, 9, voting.STATUSES - 1]
    assert max(Status) < voting.STATUSES
    assert on_ranks(2, rounds.settled, statuses=statuses) == [statuses] * 2
