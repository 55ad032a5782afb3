import copy

import pytest
import torch

from mmoom import TrainingStopped
from tests.support import faults, zoo
from tests.support.runs import ALL_HOOKS, Call, assert_same, build

NAN_SKIP, AUTO_BATCH, MEMORY_LEAK = ALL_HOOKS


@pytest.mark.parametrize('model', ['toy', *zoo.EACH_MODEL])
def test_a_healthy_run_is_bit_identical(train, model):
    settings = dict(iters=5, optim=dict(accumulative_counts=2, clip_grad=dict(max_norm=5)))
    stock, guarded = train(model, **settings), train(model, ALL_HOOKS, **settings)
    assert_same(guarded.weights, stock.weights)
    assert_same(guarded.optimizer_state, stock.optimizer_state)
    assert len(guarded.events('loss')) == 5
    assert 'could not' not in guarded.log


@pytest.mark.parametrize(
    'hooks', [[NAN_SKIP], [AUTO_BATCH], [MEMORY_LEAK, AUTO_BATCH, NAN_SKIP], [NAN_SKIP] * 2]
)
def test_any_hooks_in_any_order_leave_epochs_with_ema_and_validation_alone(train, hooks):
    settings = dict(epochs=2, iters=3, val=dict(length=3))
    ema = dict(type='EMAHook', momentum=0.1)
    stock, guarded = train('toy', [ema], **settings), train('toy', [*hooks, ema], **settings)
    assert_same(guarded.weights, stock.weights)
    scores = [
        [s['scores'] for s in r.runner.val_evaluator.metrics[0].seen] for r in (stock, guarded)
    ]
    torch.testing.assert_close(*scores, rtol=0, atol=0)


def test_the_model_can_be_copied_between_steps_and_is_unwrapped_after_an_error(tmp_path):
    def boom(_):
        raise KeyError('boom')

    copies = []
    hooks = [
        *ALL_HOOKS,
        Call(after_train_iter=lambda runner: copies.append(copy.deepcopy(runner.model))),
        faults.Inject('head', {2}, boom),
    ]
    run = build('toy', hooks, work_dir=tmp_path)
    model_before = set(vars(run.model))
    bce, enter = torch._C._nn.binary_cross_entropy, torch.autocast.__enter__
    with pytest.raises(KeyError, match='boom'):
        run.runner.train()
    assert [set(vars(model)) for model in (*copies, run.model)] == [model_before] * 3
    assert not {'backward', 'step', 'zero_grad'} & set(vars(run.runner.optim_wrapper))
    assert (torch._C._nn.binary_cross_entropy, torch.autocast.__enter__) == (bce, enter)


def test_prefixed_names_need_no_import(train):
    hooks = [dict(type=f'mmoom.{hook["type"]}') for hook in ALL_HOOKS]
    run = train('toy', hooks, dataset=dict(faults={2: 'nan'}))
    assert len(run.events('non_finite', 'skip')) == 1


def test_one_hook_twice_with_different_arguments_is_refused(train):
    with pytest.raises(TrainingStopped, match='NaNSkipHook is in the config twice'):
        train('toy', [dict(NAN_SKIP, max_consecutive=count) for count in (3, 4)])


def test_an_unwritable_event_folder_does_not_end_training(train):
    def block(runner):
        with open(f'{runner.log_dir}/mmoom', 'w'):
            pass

    run = train('toy', [Call(before_run=block), *ALL_HOOKS], dataset=dict(faults={2: 'nan'}))
    assert run.runner.iter == 4
    assert run.log.count('could not write an event') == 1
    assert 'iteration 2 was skipped' in run.log


def test_a_model_that_logs_floats_trains(train):
    def log_floats(runner):
        parse = runner.model.parse_losses

        def parse_to_floats(losses):
            loss, logged = parse(losses)
            return loss, {name: value.item() for name, value in logged.items()}

        runner.model.parse_losses = parse_to_floats

    assert_same(
        train('toy', [Call(before_run=log_floats), *ALL_HOOKS]).weights, train('toy').weights
    )
