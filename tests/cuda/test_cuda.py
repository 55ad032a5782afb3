"""The paths that only a GPU has. These need only torch and mmengine, and skip without a GPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.support import faults
from tests.support.data import file_name
from tests.support.runs import ALL_HOOKS, assert_same, build

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA GPU')

NAN_SKIP, AUTO_BATCH, _ = ALL_HOOKS
LARGE = dict(batch=16, size=256, changes=dict(depth=8))


@pytest.fixture(autouse=True)
def repeatable_kernels():
    torch.cuda.empty_cache()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Peak(faults.AroundStep):
    reserved = 0

    def around(self, runner, step, *args, **kwargs):
        outputs = step(*args, **kwargs)
        self.reserved = max(self.reserved, torch.cuda.max_memory_reserved())
        return outputs


def test_a_real_allocator_failure_is_recomputed_to_the_same_weights(train):
    peak = Peak()
    expected = {name: value.cpu() for name, value in train('toy', [peak], **LARGE).weights.items()}
    torch.cuda.empty_cache()
    run = train('toy', [dict(AUTO_BATCH, memory_limit=int(peak.reserved * 0.7))], **LARGE)
    assert 'CUDA out of memory' in run.events('oom', 'recompute')[0]['error']
    assert_same({name: value.cpu() for name, value in run.weights.items()}, expected)


def test_a_nan_under_fp16_leaves_no_trace_and_overflows_go_to_the_scaler(train):
    def optim():
        return dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=2.0**24))

    run = train('toy', ALL_HOOKS, iters=16, optim=optim(), dataset=dict(faults={28: 'nan'}))
    assert run.events('non_finite', 'overflow') and len(run.events('non_finite', 'skip')) == 1
    assert_same(run.weights, train('toy', [faults.Omit({14})], iters=16, optim=optim()).weights)


def test_binary_cross_entropy_on_nan_does_not_ruin_the_device(train):
    def assign(scores):
        F.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores))

    hooks = [NAN_SKIP, faults.Inject('head', range(4), assign)]
    run = train('toy', hooks, dataset=dict(faults={2: 'nan'}))
    torch.cuda.synchronize()
    assert [event['iter'] for event in run.events('non_finite', 'skip')] == [2]


def test_a_sample_too_large_for_the_gpu_is_evaluated_on_the_cpu(tmp_path):
    val, seen = dict(length=3, batch=1, sizes={1: 2048}), []
    for name, hooks in dict(capped=[dict(AUTO_BATCH, memory_limit='160MiB')], free=[]).items():
        run = build('toy', hooks, work_dir=tmp_path / name, val=val)
        run.runner.val()
        seen.append([sample['scores'].cpu() for sample in run.runner.val_evaluator.metrics[0].seen])
        assert (file_name(1) in run.log) == bool(hooks) and run.model.head.weight.is_cuda
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-4)


def test_a_healthy_step_waits_for_the_gpu_at_most_twice_more(train):
    class Syncs(faults.AroundStep):
        def around(self, runner, step, *args, **kwargs):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter('always')
                torch.cuda.set_sync_debug_mode('warn')
                try:
                    outputs = step(*args, **kwargs)
                finally:
                    torch.cuda.set_sync_debug_mode('default')
            self.count = sum('synchroniz' in str(warning.message) for warning in caught)
            return outputs

    stock, guarded = Syncs(), Syncs()
    train('toy', [stock], iters=6)
    train('toy', [*ALL_HOOKS, guarded], iters=6)
    assert stock.count < guarded.count <= stock.count + 2
