"""Guard in a loop of accelerate ends with the weights of the stock loop."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from mmoom import Guard, TrainingStopped
from tests.support import amp, card, devices
from tests.support.runs import assert_same
from tests.support.small import Backward, network

accelerate = pytest.importorskip('accelerate')


def prepared(steps=2, batches=5, nan=(), scale=None):
    for state in (accelerate.state.AcceleratorState, accelerate.state.GradientState):
        state._reset_state()
    accelerate.PartialState._reset_state()
    accelerator = accelerate.Accelerator(
        cpu=devices.name() == 'cpu',
        gradient_accumulation_steps=steps,
        mixed_precision='fp16' if scale else 'no',
        kwargs_handlers=[accelerate.GradScalerKwargs(init_scale=scale)] if scale else [],
    )
    model, rows = network(lambda: nn.BatchNorm1d(16)), torch.randn(batches, 4, 16)
    rows[list(nan)] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = torch.utils.data.DataLoader(rows.flatten(0, 1), 4)
    return accelerator, *accelerator.prepare(model, optimizer, loader, schedule)


def weights(options=None, inside=True, scheduled=True, failing=None, **set_up):
    """`options` are Guard's. Without them it is the stock loop, which leaves out NaN batches."""
    accelerator, model, optimizer, loader, schedule = prepared(**set_up)
    failure = Backward(model[2][0].weight)

    def compute_loss(rows):
        return (model(rows) - 1).square().mean()

    if options is not None:
        options = {
            name: accelerator.scaler if name == 'scaler' else options[name] for name in options
        }
        guard = Guard(model, optimizer, clip_grad_norm=0.3, **options)
    for _ in range(3):
        for index, rows in enumerate(loader):
            with accelerator.accumulate(model) if inside else nullcontext():
                if options is not None:
                    failure.times = index == failing
                    guard.step(compute_loss, rows)
                else:
                    if not rows.isnan().any():
                        accelerator.backward(compute_loss(rows))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.3)
                    optimizer.step()
                    optimizer.zero_grad()
                if scheduled:
                    schedule.step()
    return model.state_dict()


@pytest.mark.parametrize('options', [{}, dict(accumulate=2)], ids=['untold', 'told'])
@pytest.mark.parametrize('batches', [1, 4, 5])
def test_guard_follows_its_windows_also_at_an_epochs_end(options, batches):
    assert_same(weights(options, batches=batches), weights(batches=batches))


@pytest.mark.parametrize('at', [2, 3])
def test_faults_within_a_window_and_at_its_end(at):
    assert_same(weights({}, failing=at), weights())
    assert_same(weights({}, nan=[at]), weights(nan=[at]))


@pytest.mark.parametrize('steps', [1, 2])
def test_outside_accumulate_guard_counts_its_own_windows(steps):
    own = weights(dict(accumulate=2), inside=False, scheduled=False, steps=steps, batches=4)
    assert_same(own, weights(scheduled=False, batches=4))


def test_two_lengths_of_window_are_refused():
    with pytest.raises(TrainingStopped, match='accumulate=3'):
        weights(dict(accumulate=3))


@card.needs_cuda
@pytest.mark.parametrize('options', [{}, dict(scaler=True)], ids=['untold', 'told'])
@pytest.mark.parametrize(('steps', 'scale'), [(1, 256.0), (2, 256.0), (2, 2.0**19)])
def test_fp16_also_where_the_scaler_drops_updates(options, steps, scale):
    set_up = dict(steps=steps, scale=scale)
    assert_same(weights(options, failing=1, **set_up), weights(**set_up))


@card.needs_cuda
def test_a_second_scaler_is_refused():
    _, model, optimizer, *_ = prepared(scale=256.0)
    with pytest.raises(ValueError, match='scaler'):
        Guard(model, optimizer, scaler=amp.grad_scaler())


def test_an_optimizer_whose_engine_makes_the_update_is_refused():
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

    _, model, optimizer, *_ = prepared()
    with pytest.raises(TrainingStopped, match='DeepSpeedOptimizerWrapper'):
        Guard(model, DeepSpeedOptimizerWrapper(optimizer.optimizer))
