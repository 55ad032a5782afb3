"""A run that is killed with no warning, as by the kernel or a scheduler, and then resumed."""

import os
import signal

import pytest
import torch

from mmoom.integrations.mmengine.checkpoint import save_rescue_checkpoint
from tests.support import faults, runs
from tests.support.runs import ALL_HOOKS, Call, assert_same

# mmengine's checkpoints hold no random state, so only a model without dropout resumes exactly.
RECIPE = dict(epochs=3, iters=4, batch=4, size=32, changes=dict(dropout=0.0))
CAP = 1.2 * 2**20  # about two thirds of what the stock step takes


def guarded(folder, *hooks, **arguments):
    """Each epoch has a NaN image, and no step fits without a plan."""
    hooks = [*ALL_HOOKS, dict(type='CheckpointHook', interval=1), *hooks, faults.Cap(CAP)]
    poisoned = dict(faults={5: 'nan'})
    return runs.train('toy', hooks, work_dir=folder, dataset=poisoned, **RECIPE, **arguments)


def die_while_saving_a_rescue_checkpoint(folder):
    def half_a_file(_, file):
        file.write(b'half')
        os.kill(os.getpid(), signal.SIGKILL)

    def save(runner):
        if runner.iter == 6:
            torch.save = half_a_file
            save_rescue_checkpoint(runner, 'low_memory.pth', for_resume=True)

    guarded(folder, Call(before_train_iter=save))


@pytest.mark.quick
def test_a_killed_run_resumes_with_its_plans_and_counts_to_the_same_weights(
    in_own_process, tmp_path, train
):
    script = (
        f'import sys, {__name__} as test; test.die_while_saving_a_rescue_checkpoint(sys.argv[1])'
    )
    folder = tmp_path / 'killed'
    status, events = in_own_process(script, folder)
    assert status == -signal.SIGKILL
    actions = [(event['action'], event['iter']) for event in events]
    assert {('recompute', 1), ('skip', 2), ('skip', 6)} <= set(actions)

    resumed = guarded(folder, resume=True)
    assert [event['iter'] for event in resumed.events('non_finite', 'skip')] == [6, 10]
    assert resumed.events('non_finite', 'summary')[0]['skipped'] == 3
    assert not resumed.events('oom', 'recompute'), 'it searched for a plan again'
    assert resumed.events('oom', 'summary')[0]['recomputed_batches'] == 9
    assert_same(resumed.weights, train('toy', [faults.Omit({1, 5, 9})], **RECIPE).weights)
