"""A run that is stopped and resumed ends as one that never stopped."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine.dataset import DefaultSampler
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch.utils.data import RandomSampler, Sampler, WeightedRandomSampler

from mmoom import TrainingStopped
from tests.support import amp, devices
from tests.support.resumable import FIVE_HOOKS, RESUME, Kill, Mosaic, Net, Rows, Setup, events_in
from tests.support.runs import Call

LOOPS = pytest.mark.parametrize('by_epoch', [True, False], ids=['epochs', 'iterations'])
WORKERS = dict(none={}, persistent=dict(workers=2), new=dict(workers=2, persistent=False))


def actions(folder):
    return [event['action'] for event in events_in(folder, 'resume')]


@LOOPS
@pytest.mark.parametrize('workers', WORKERS)
def test_a_healthy_run_is_the_stock_run_and_leaves_the_same_checkpoints(
    tmp_path, by_epoch, workers
):
    setup = Setup(by_epoch, epochs=2, **WORKERS[workers], checkpoint=dict(interval=2))
    folders = tmp_path / 'stock', tmp_path / 'hooks'
    assert setup.train(folders[1], FIVE_HOOKS).outcome == setup.train(folders[0]).outcome
    files = [sorted(one.name for one in folder.glob('*.pth')) for folder in folders]
    pointers = [(folder / 'last_checkpoint').read_text().rpartition('/')[2] for folder in folders]
    assert (files[1], pointers[1]) == (files[0], pointers[0])


@LOOPS
@pytest.mark.parametrize('workers', WORKERS)
def test_stops_in_a_window_at_an_epochs_end_and_in_validation(
    stop_and_resume, stock, tmp_path, by_epoch, workers
):
    setup = Setup(by_epoch, accumulate=3, **WORKERS[workers])
    hooks = FIVE_HOOKS if workers == 'persistent' else [RESUME]
    moments = ('step', 2), ('step', 3), ('validation', 4), ('step', 3)
    result = stop_and_resume(setup, *moments, hooks=hooks)
    assert result.outcome == stock(setup)
    assert result.counts['step'] == 2
    assert actions(tmp_path) == ['exact'] * 4


@LOOPS
def test_earlier_samples_are_not_loaded_again(stop_and_resume, by_epoch):
    result = stop_and_resume(Setup(by_epoch, epochs=1, batches=9), ('step', 7))
    assert result.counts['load'] == 2 * 4 + 8  # two batches, and the validation


@pytest.mark.parametrize(
    ('by_epoch', 'saves_by_epoch'), [(True, True), (True, False), (False,) * 2]
)
def test_each_of_checkpoint_hooks_files_resumes(tmp_path, by_epoch, saves_by_epoch):
    saving = dict(by_epoch=saves_by_epoch, interval=1 if saves_by_epoch else 2, max_keep_ckpts=-1)
    setup = Setup(by_epoch, epochs=2, accumulate=3, checkpoint=dict(saving, save_best=None))
    expected = setup.train(tmp_path, [RESUME]).outcome
    files = sorted(tmp_path.glob('*.pth'))
    assert len(files) == (2 if saves_by_epoch else 5)
    for file in files:
        resumed = setup.train(tmp_path / file.stem, [RESUME], resume=True, load_from=str(file))
        assert resumed.outcome == expected, file.name


@LOOPS
def test_with_no_seed_the_run_keeps_the_one_that_it_drew(tmp_path, stock, by_epoch):
    setup = Setup(by_epoch, workers=1, persistent=False, seed=None)
    with pytest.raises(SystemExit):
        setup.train(tmp_path, [RESUME], {('step', 2): Kill()})
    np.random.seed(12345)
    result = setup.train(tmp_path, [RESUME], resume=True)
    assert result.outcome == stock(replace(setup, seed=result.seed))


def test_the_file_of_a_run_that_mmoom_stopped_repeats_the_step(tmp_path, stock):
    def spoiled():
        model = Net()
        model.body.register_forward_hook(
            lambda _, __, out: out * np.nan if model.calls == 2 else out
        )
        return model

    setup = Setup(epochs=1, workers=2, accumulate=3)
    hooks = [dict(type='NaNSkipHook', max_consecutive=1), RESUME]
    with pytest.raises(TrainingStopped, match='mmoom_iter_2'):
        replace(setup, model=spoiled).train(tmp_path, hooks)
    file = str(tmp_path / 'mmoom_iter_2.pth')
    assert setup.train(tmp_path, hooks, resume=True, load_from=file).outcome == stock(setup)


def test_a_gradient_scaler_and_its_scaled_gradients(stop_and_resume, stock, monkeypatch):
    amp.enable(monkeypatch)
    scaling = dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=4.0, growth_interval=2))
    setup = Setup(epochs=2, accumulate=2, optim=scaling)
    assert stop_and_resume(setup, ('step', 3)).outcome == stock(setup)


def test_a_parameter_that_is_seldom_used(stop_and_resume, stock):
    setup = Setup(epochs=2, model=functools.partial(Net, has_rare_head=True))
    assert stop_and_resume(setup, ('step', 4)).outcome == stock(setup)


class Noise:
    """It has its own generators and a counter, and keeps a scratch value as RandomResize does."""

    def __init__(self):
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)
        self.calls, self.last = 0, None

    def __call__(self, inputs, index):
        self.calls, self.last = self.calls + 1, (index, inputs.clone())
        return inputs + (self.numpy.random() + self.python.random()) / self.calls


@pytest.mark.parametrize(('transform', 'workers'), [(Noise, 0), (Noise, 2), (Mosaic, 0)])
def test_a_transforms_own_state(stop_and_resume, stock, tmp_path, transform, workers):
    setup = Setup(epochs=2, workers=workers, transform=transform)
    assert stop_and_resume(setup, ('step', 7)).outcome == stock(setup)
    assert actions(tmp_path) == ['exact']


class OwnGenerator(Sampler):
    def __init__(self, length):
        self.length, self.generator = length, np.random.RandomState(0)

    def __iter__(self):
        return iter(self.generator.permutation(self.length))

    def __len__(self):
        return self.length


class EagerBatches:
    def __init__(self, length):
        self.length, self.sampler = length, None

    def __iter__(self):
        return iter(torch.randperm(self.length).view(-1, 4).tolist())

    def __len__(self):
        return self.length // 4


SAMPLERS = dict(
    global_rng=lambda rows: dict(sampler=RandomSampler(rows)),
    weighted=lambda rows: dict(sampler=WeightedRandomSampler([1.0] * len(rows), len(rows))),
    own_generator=lambda rows: dict(sampler=OwnGenerator(len(rows))),
    eager=lambda rows: dict(batch_sampler=EagerBatches(len(rows)), batch_size=1),
)


@pytest.mark.parametrize('sampler', SAMPLERS)
def test_samplers_that_mmoom_does_not_know(stop_and_resume, stock, sampler):
    setup = Setup(workers=1, loader=SAMPLERS[sampler])
    assert stop_and_resume(setup, ('step', 7), ('validation', 1)).outcome == stock(setup)


def test_an_iteration_loop_whose_sampler_ends(stop_and_resume, stock, monkeypatch):
    monkeypatch.setattr('mmengine.runner.loops.time.sleep', lambda _: None)
    setup = Setup(False, loader=lambda rows: dict(sampler=DefaultSampler(rows, seed=0)))
    assert stop_and_resume(setup, ('step', 7), ('step', 3)).outcome == stock(setup)


@LOOPS
def test_mmdets_buckets_of_aspect_ratios(stop_and_resume, stock, tmp_path, by_epoch):
    samplers = pytest.importorskip('mmdet.datasets.samplers')
    batches = dict(batch_sampler=dict(type=samplers.AspectRatioBatchSampler))
    setup = Setup(by_epoch, epochs=2, batches=8, loader=lambda _: batches)
    assert stop_and_resume(setup, ('step', 3), ('step', 1), ('step', 3)).outcome == stock(setup)
    assert actions(tmp_path) == ['exact'] * 3


class SwitchPipeline(Hook):
    """As mmdet's PipelineSwitchHook."""

    has_switched = False

    def before_train_epoch(self, runner):
        if runner.epoch >= 1 and not self.has_switched:
            self.has_switched = True
            runner.train_dataloader.dataset.transform = Noise()
            runner.train_dataloader._iterator = None


def test_a_hook_that_replaces_the_workers_once(stop_and_resume, stock, tmp_path):
    setup = Setup(epochs=4, workers=2, user_hooks=lambda: [SwitchPipeline()])
    result = stop_and_resume(setup, ('validation', 1), ('validation', 3), ('step', 2))
    assert result.outcome == stock(setup)
    assert actions(tmp_path) == ['exact'] * 3


def replace_the_loader(runner):
    """As mmyolo's YOLOXModeSwitchHook, which acts in one epoch only."""
    if runner.epoch == 1:
        settings = Setup(workers=1)._loader(Rows(20, Noise()), 'DefaultSampler')
        runner.train_loop.dataloader = runner.build_dataloader(settings, seed=runner.seed)


def replace_a_layer(runner):
    if runner.epoch == 1:
        runner.model.body[2] = torch.nn.Tanh()


@pytest.mark.parametrize('switch', [replace_the_loader, replace_a_layer])
def test_a_switch_in_an_earlier_epoch_is_made_again(stop_and_resume, stock, tmp_path, switch):
    setup = Setup(user_hooks=lambda: [Call(before_train_epoch=switch)])
    assert stop_and_resume(setup, ('step', 7), ('step', 5)).outcome == stock(setup)
    assert actions(tmp_path) == ['exact'] * 2


class FreezeAtFirst(Hook):
    """As mmpretrain's SwAVHook."""

    is_frozen = False

    def before_train_iter(self, runner, **_):
        if self.is_frozen != (runner.iter < 3):
            self.is_frozen = not self.is_frozen
            runner.model.body[0].requires_grad_(not self.is_frozen)


def test_a_hooks_own_flag(stop_and_resume, stock):
    setup = Setup(epochs=1, user_hooks=lambda: [FreezeAtFirst()])
    assert stop_and_resume(setup, ('step', 3)).outcome == stock(setup)


def test_a_validation_before_the_first_step(stop_and_resume, stock):
    first = Call(before_train=lambda runner: list(runner.val_loop.dataloader))
    setup = Setup(epochs=2, workers=1, user_hooks=lambda: [first])
    assert stop_and_resume(setup, ('step', 3)).outcome == stock(setup)


class TwoOptimizers(Net):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            wrapper.update_params(self(**self.data_preprocessor(data), mode='loss')['loss'])
        return {}


def test_several_optimizers_keep_their_windows(tmp_path):
    def train(folder, *args, **kwargs):
        model = TwoOptimizers().to(devices.device())
        parts = dict(first=model.body[:2], last=model.body[2:])
        wrappers = {
            name: OptimWrapper(torch.optim.SGD(part.parameters(), lr=0.1), accumulative_counts=3)
            for name, part in parts.items()
        }
        kwargs.update(optim_wrapper=OptimWrapperDict(**wrappers), param_scheduler=None)
        return Setup(epochs=1, model=lambda: model).train(folder, *args, **kwargs).outcome

    with pytest.raises(SystemExit):
        train(tmp_path, [RESUME], {('step', 4): Kill()})
    assert train(tmp_path, [RESUME], resume=True) == train(tmp_path / 'stock')


def shrink_at_each_epoch(runner):
    runner.model.body[0].weight.data.mul_(0.9)
    runner.model.weight *= 0.5
    runner.optim_wrapper.optimizer.param_groups[0]['weight_decay'] *= 2
    if runner.epoch == 1:
        runner.model.body[4].requires_grad_(False)


def test_what_a_hook_does_as_an_epoch_starts_is_done_once(stop_and_resume, stock):
    setup = Setup(user_hooks=lambda: [Call(before_train_epoch=shrink_at_each_epoch)])
    assert stop_and_resume(setup, ('step', 7), ('validation', 1), ('step', 2)).outcome == stock(
        setup
    )


def peek(runner):
    next(iter(runner.train_dataloader))


def test_a_hook_that_takes_a_few_batches_from_persistent_workers(stop_and_resume, stock):
    setup = Setup(workers=2, user_hooks=lambda: [Call(after_train_epoch=peek)])
    assert stop_and_resume(setup, ('validation', 1)).outcome == stock(setup)


def test_early_stopping_keeps_its_count(stop_and_resume, stock):
    stopping = dict(type='EarlyStoppingHook', monitor='toy/score', rule='greater', min_delta=1)
    setup = Setup(epochs=5, batches=2, user_hooks=lambda: [dict(stopping, patience=2)])
    expected = stock(setup)
    assert expected['iteration'] == 6
    assert stop_and_resume(setup, ('step', 5)).outcome == expected


def test_hooks_after_the_checkpoint_hook_still_run(tmp_path, stock):
    def late():
        return [Call('LOWEST', after_train_epoch=shrink_at_each_epoch)]

    setup = Setup(epochs=2, user_hooks=late, checkpoint=dict(save_best=None))
    setup.train(tmp_path, [RESUME])
    resumed = setup.train(tmp_path, [RESUME], resume=True, load_from=str(tmp_path / 'epoch_1.pth'))
    assert resumed.outcome == stock(setup)


def test_a_setting_that_the_user_edits_before_resuming_takes_effect(stop_and_resume):
    def without_loss():
        model = Net()
        model.weight = 0.0
        return model

    losses = []
    note = Call(after_train_epoch=lambda r: losses.append(r.message_hub.get_scalar('train/loss')))
    setup = Setup(epochs=1)
    edited = replace(setup, model=without_loss, user_hooks=lambda: [note])
    stop_and_resume(setup, ('step', 2), resumed=edited)
    assert [value > 0 for value in losses[0].data[0]] == [True, True, False, False, False]
