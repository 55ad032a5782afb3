"""What a healthy step costs, as counts. benchmarks/cost.py has the times."""

import pytest
import torch

from mmoom.patching import patched
from mmoom.torch_private import OperatorMode
from tests.support import faults
from tests.support.runs import ALL_HOOKS

_WAITING_OPERATORS = ('_local_scalar_dense', 'nonzero', 'equal', 'is_nonzero', 'masked_select')


class Waits(faults.AroundStep):
    """Counts the calls of the last step that would make the host wait for a GPU."""

    def around(self, runner, step, *args, **kwargs):
        self.count, outer, tolist = 0, self, torch.Tensor.tolist

        class Operators(OperatorMode):
            def dispatch(self, operator, args, kwargs):
                outer.count += operator.__name__.split('.')[0] in _WAITING_OPERATORS
                return operator(*args, **kwargs)

        def counted_tolist(tensor):
            self.count += 1
            return tolist(tensor)

        with Operators(), patched(torch.Tensor, 'tolist', counted_tolist):
            return step(*args, **kwargs)


@pytest.mark.parametrize('model', ['toy', 'yolox'])
def test_a_healthy_step_waits_for_the_device_twice_more(train, model):
    stock, guarded = Waits(), Waits()
    train(model, [stock], size=64)
    train(model, [*ALL_HOOKS, guarded], size=64)
    assert guarded.count == stock.count + 2


@pytest.mark.parametrize(('window', 'copies'), [(1, 0), (2, 1)])
def test_weights_are_never_copied_and_gradients_only_under_accumulation(train, window, copies):
    class LastPeak(faults.Cap):
        def around(self, runner, step, *args, **kwargs):
            self.meter.peak = 0
            return super().around(runner, step, *args, **kwargs)

    stock, guarded = LastPeak(), LastPeak()
    settings = dict(size=128, batch=4, optim=dict(accumulative_counts=window))
    run = train('retinanet', [stock], **settings)
    train('retinanet', [*ALL_HOOKS, guarded], **settings)
    gradients = sum(4 * p.numel() for p in run.model.parameters() if p.requires_grad)
    assert (guarded.meter.peak - stock.meter.peak) / gradients == pytest.approx(copies, abs=0.1)
