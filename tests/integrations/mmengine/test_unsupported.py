"""Set-ups with a step of their own either work, or are refused by name."""

import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import MODELS

from mmoom import TrainingStopped
from tests.support import faults
from tests.support.runs import ALL_HOOKS, Call, assert_same, build
from tests.support.toy import Toy


@MODELS.register_module(force=True)
class OwnStep(Toy):
    def __init__(self, style):
        super().__init__(dropout=0.0, frozen_norm=True)
        self.style = style
        self.register_buffer('teacher', torch.zeros(3, 8))

    def train_step(self, data, optim_wrapper):
        if self.style == 'zero_first':
            optim_wrapper.zero_grad()
        try:
            loss = 3 * self(**self.data_preprocessor(data, True), mode='loss')['loss_cls']
            getattr(self, self.style)(loss, optim_wrapper)
        except ZeroDivisionError:
            pass
        self.teacher.lerp_(self.head.weight.detach(), 0.5)  # it must see the updated weights
        return dict(loss=loss)

    def usual(self, loss, wrapper):
        wrapper.update_params(loss)

    def zero_first(self, loss, wrapper):
        wrapper.backward(loss / 2, retain_graph=True)
        wrapper.backward(loss / 2)
        wrapper.step()

    def own_backward(self, loss, wrapper):
        loss.backward()
        wrapper.step()
        wrapper.zero_grad()

    def two_steps(self, loss, wrapper):
        wrapper.update_params(loss)
        wrapper.step()

    def bare_optimizer(self, loss, wrapper):
        wrapper.backward(loss)
        wrapper.optimizer.step()


def own(style):
    return dict(type='OwnStep', style=style)


def at_most_two(scores):
    if len(scores) > 2 and torch.is_grad_enabled():
        faults.fail_allocation()


@pytest.mark.parametrize('style', ['usual', 'zero_first', 'own_backward'])
def test_a_models_own_step_with_a_teacher_survives_nan_and_a_failed_allocation(train, style):
    failure = faults.Inject('backbone.1', {2}, faults.fail_allocation, backward=True, times=1)
    hooks = [*ALL_HOOKS, failure] if style != 'zero_first' else ALL_HOOKS
    run = train(own(style), hooks, dataset=dict(faults={2: 'nan'}))
    assert_same(run.weights, train(own(style), [faults.Omit({1})]).weights)


@pytest.mark.parametrize('style', ['usual', 'zero_first'])
def test_a_models_own_step_is_split_and_its_teacher_moves_once(train, style):
    run = train(own(style), [*ALL_HOOKS, faults.Inject('head', range(4), at_most_two)], batch=5)
    assert run.events('oom', 'split')
    assert_same(run.weights, train(own(style), batch=5).weights, atol=1e-6)


def test_a_step_that_calls_backward_itself_is_not_split_at_the_wrong_scale(tmp_path):
    hooks = [*ALL_HOOKS, faults.Inject('head', range(4), at_most_two)]
    run = build(own('own_backward'), hooks, batch=4, work_dir=tmp_path)
    with pytest.raises(TrainingStopped, match=r'OwnStep.train_step calls loss.backward\(\) itself'):
        run.runner.train()
    assert len(run.events('error', 'stop')) == 1


@pytest.mark.parametrize(
    ('style', 'words'),
    [
        ('two_steps', 'OwnStep steps its optimizer more than once'),
        ('bare_optimizer', 'OwnStep.train_step changed'),
    ],
)
def test_a_step_that_cannot_be_rolled_back_is_refused_in_its_first_iteration(
    tmp_path, style, words
):
    run = build(own(style), ALL_HOOKS, work_dir=tmp_path)
    with pytest.raises(TrainingStopped, match=words):
        run.runner.train()
    assert run.runner.iter == 0
    assert len(run.events('unsupported', 'stop')) == 1 and not run.events('error')


@pytest.mark.parametrize(
    'name', ['DeepSpeedOptimWrapper', 'ColossalAIOptimWrapper', 'ApexOptimWrapper']
)
def test_wrappers_that_keep_their_own_gradients_are_refused_by_name(train, name):
    def swap(runner):
        runner.optim_wrapper.__class__ = type(name, (OptimWrapper,), {})

    with pytest.raises(TrainingStopped, match=name):
        train('toy', [Call(before_run=swap), *ALL_HOOKS])


def test_fsdp_is_refused_by_name(train):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def shard(runner):
        # It needs a GPU, so only its type stands in.
        wrapper = FullyShardedDataParallel.__new__(FullyShardedDataParallel)
        torch.nn.Module.__init__(wrapper)
        runner.model = wrapper

    hooks = [Call('HIGHEST', before_train=shard), *ALL_HOOKS[:2]]
    with pytest.raises(TrainingStopped, match='FullyShardedDataParallel'):
        train('toy', hooks)
