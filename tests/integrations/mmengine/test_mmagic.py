"""mmagic's own GANs, from its configs and narrowed."""

import pytest

from tests.support import faults
from tests.support.gans import Omit, WhileTraining, state_of
from tests.support.mmagic_gans import GANS, train
from tests.support.runs import assert_same

pytestmark = pytest.mark.toolbox


@pytest.mark.parametrize('name', GANS)
def test_it_takes_the_stock_steps_through_a_nan_and_failed_allocations(tmp_path, name):
    def run(hooks, nan=None):
        folder = tmp_path / f'run{len(list(tmp_path.iterdir()))}'
        return train(name, hooks, nan=nan, work_dir=folder, iters=8)

    late = GANS[name].late
    failure = WhileTraining(late, {1, 5}, faults.fail_allocation, backward=True, times=1)
    nan = WhileTraining(late, {3}, faults.to_nan, backward=True)
    guarded = run([dict(type='GuardHook'), failure, nan], nan=12)
    assert failure.fired == 2
    assert [event['iter'] - 1 for event in guarded.events('non_finite', 'skip')] == [3, 6]
    assert {event['exact'] for event in guarded.events('oom') if event['iter'] in (2, 6)} == {True}
    assert not guarded.events('rollback') and 'could not' not in guarded.log
    assert_same(state_of(guarded), state_of(run([Omit({3, 6})])))
