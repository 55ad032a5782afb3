"""Where a resume can't be exact, the run goes on from the same place and says what differs."""

import itertools
import os
import threading
from dataclasses import replace

import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.runner import IterBasedTrainLoop
from torch.utils.data import DataLoader, IterableDataset, Sampler

from mmoom import TrainingStopped
from tests.support.resumable import RESUME, Kill, Mosaic, Net, Rows, Setup, events_in
from tests.support.runs import Call


def differences(folder):
    [event] = events_in(folder, 'resume')
    assert event['action'] == 'inexact'
    return event['differences']


class Record(Hook):
    seen = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        Record.seen.append((runner.iter, batch_idx, [int(one) for one in data_batch['index']]))


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(Record, 'seen', [])
    return Record.seen


def assert_same_batches(seen):
    """The first half is of the stock run."""
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_a_mosaics_cache_in_workers_is_named(stop_and_resume, stock, tmp_path, seen):
    setup = Setup(epochs=2, workers=2, transform=Mosaic, user_hooks=lambda: [Record()])
    stock(setup)
    stop_and_resume(setup, ('step', 3))
    assert differences(tmp_path) == ['the workers start without their Mosaic.cache']
    assert_same_batches(seen)


def test_another_number_of_workers(stop_and_resume, stock, tmp_path, seen):
    setup = Setup(epochs=2, workers=2, user_hooks=lambda: [Record()])
    stock(setup)
    stop_and_resume(setup, ('step', 3), resumed=replace(setup, workers=0))
    assert 'there were 2 workers' in differences(tmp_path)
    assert_same_batches(seen)


class Unrepeatable(Sampler):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(sorted(range(self.length), key=lambda _: os.urandom(4)))

    def __len__(self):
        return self.length


def test_a_sampler_that_does_not_repeat_itself(stop_and_resume, tmp_path):
    setup = Setup(epochs=2, loader=lambda rows: dict(sampler=Unrepeatable(len(rows))))
    result = stop_and_resume(setup, ('step', 3))
    assert differences(tmp_path) == ['Unrepeatable gives the samples in another order']
    assert (result.counts['step'], result.outcome['iteration']) == (7, 10)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(map(Rows(20).__getitem__, range(20)))

    def __len__(self):
        return 20


@pytest.mark.parametrize('by_epoch', [True, False])
def test_a_stream_is_read_up_to_its_place(tmp_path, seen, by_epoch):
    def train(folder, *args, **kwargs):
        loader = DataLoader(Stream(), batch_size=4, collate_fn=pseudo_collate)
        setup = Setup(by_epoch, epochs=1, user_hooks=lambda: [Record()])
        setup.train(folder, *args, **kwargs, train_dataloader=loader)

    train(tmp_path / 'stock')
    with pytest.raises(SystemExit):
        train(tmp_path, [RESUME], {('step', 3): Kill()})
    train(tmp_path, [RESUME], resume=True)
    assert 'by index' in differences(tmp_path)[0]
    assert_same_batches(seen)


def test_another_batch_size_goes_on_after_the_same_samples(stop_and_resume, tmp_path, seen):
    setup = Setup(epochs=1, batches=6, user_hooks=lambda: [Record()])
    stop_and_resume(setup, ('step', 4), resumed=replace(setup, loader=lambda _: dict(batch_size=8)))
    assert 'there were 24 samples in batches of 4' in differences(tmp_path)
    assert sorted(index for *_, batch in seen for index in batch) == list(range(24))


class Lazy(Net):
    """A flag that came back without its helper would make the next step fail."""

    has_helper = False

    def forward(self, **arguments):
        if not self.has_helper:
            self.has_helper, self.helper = True, os.environ.copy().items()
        assert self.helper is not None
        return super().forward(**arguments)


class Locking(Hook):
    def after_train_iter(self, runner, **_):
        self.lock = threading.Lock()


def test_state_that_is_not_restored_is_named(stop_and_resume, tmp_path):
    setup = Setup(epochs=1, model=Lazy, user_hooks=lambda: [Locking()])
    stop_and_resume(setup, ('step', 3))
    [difference] = differences(tmp_path)
    assert 'Lazy.helper' in difference and 'Locking.lock' in difference


@pytest.mark.parametrize('by_epoch', [True, False])
def test_a_checkpoint_from_without_the_hook_resumes_as_it_would_without_it(tmp_path, by_epoch):
    setup, skip = (
        Setup(by_epoch, epochs=2, workers=1, checkpoint=dict(save_best=None)),
        dict(type='NaNSkipHook'),
    )
    setup.train(tmp_path, [skip])
    file = str(tmp_path / ('epoch_1.pth' if by_epoch else 'iter_5.pth'))
    setup = replace(setup, checkpoint=None)
    outcomes = [
        setup.train(tmp_path, hooks, resume=True, load_from=file).outcome
        for hooks in ([skip], [skip, RESUME])
    ]
    assert outcomes[1] == outcomes[0]
    assert differences(tmp_path) == ['the checkpoint has no state from ResumeHook']


class Endless(Sampler):
    """As mmpose's MultiSourceSampler, whose generator lasts from one epoch to the next."""

    def __init__(self, dataset, seed):
        self.length, self.indices = len(dataset), (index * 7 % 19 for index in itertools.count())

    def __iter__(self):
        return itertools.islice(self.indices, self.length)

    def __len__(self):
        return self.length


def set_strength(runner):
    runner.train_dataloader.dataset.strength = runner.epoch


@pytest.mark.parametrize(
    ('settings', 'words'),
    [
        (dict(loader=lambda _: dict(sampler=dict(type=Endless))), 'its first order'),
        (dict(workers=1, user_hooks=lambda: [Call(before_train_epoch=set_strength)]), 'not seen'),
    ],
    ids=['generator', 'outdated workers'],
)
def test_what_is_lost_between_two_epochs_is_named(stop_and_resume, tmp_path, settings, words):
    stop_and_resume(Setup(**settings), ('validation', 3))
    [difference] = differences(tmp_path)
    assert words in difference


def test_a_longer_run_says_that_its_schedulers_are_the_old_ones(stop_and_resume, tmp_path):
    stop_and_resume(Setup(epochs=1), ('step', 2), resumed=Setup(epochs=2))
    assert differences(tmp_path) == ['the schedulers were set up for 5 iterations']


def test_a_checkpoint_that_is_loaded_before_train_is_not_called_exact(tmp_path):
    setup = Setup(epochs=1, checkpoint=None)
    with pytest.raises(SystemExit):
        setup.train(tmp_path, [RESUME], {('step', 2): Kill()})
    runner = setup.build(tmp_path, [RESUME], resume=True)
    runner.val()
    runner.train()
    assert 'after the loading' in differences(tmp_path)[0]


def test_load_from_takes_only_the_weights(tmp_path):
    setup = Setup(epochs=1, checkpoint=dict(save_best=None))
    setup.train(tmp_path, [RESUME])
    file, skip = str(tmp_path / 'epoch_1.pth'), dict(type='NaNSkipHook')
    outcomes = [
        setup.train(tmp_path / name, hooks, load_from=file).outcome
        for name, hooks in dict(without=[skip], hook=[RESUME]).items()
    ]
    assert outcomes[1] == outcomes[0]


def test_the_state_holds_only_built_in_types_and_tensors(tmp_path):
    Setup(epochs=1, accumulate=3, transform=Mosaic).train(tmp_path, [RESUME])
    pending = [torch.load(tmp_path / 'epoch_1.pth', weights_only=False)['mmoom_resume']]
    for item in pending:
        pending += [*item, *item.values()] if type(item) is dict else []
        pending += item if type(item) in (list, tuple) else []
    allowed = {dict, list, tuple, str, bytes, int, float, bool, type(None), torch.Tensor}
    assert len(pending) > 100 and set(map(type, pending)) <= allowed


def test_a_loop_with_its_own_run_is_refused_by_name(tmp_path):
    class OwnLoop(IterBasedTrainLoop):
        def run(self):
            return super().run()

    with pytest.raises(TrainingStopped, match='OwnLoop'):
        Setup(False).train(tmp_path, [RESUME], train_cfg=dict(type=OwnLoop, max_iters=2))
