"""Healthy uses of a Runner beside one plain `train()`."""

import copy
import errno
import pickle

import pytest
from mmengine.runner import ValLoop

from mmoom import TrainingStopped
from tests.support.data import file_name
from tests.support.runs import ALL_HOOKS, Call, build
from tests.support.validating import OnDisk, Seen, loader, validation


def saving(**more):
    return dict(default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=1, **more)))


def test_validation_alone_with_a_checkpoint_hook(tmp_path):
    assert build('toy', ALL_HOOKS, work_dir=tmp_path, val=dict(length=2), **saving()).runner.val()


@pytest.mark.parametrize(('epochs', 'workers'), [(2, 0), (None, 0), (2, 1)])
def test_training_again_after_ctrl_c(tmp_path, monkeypatch, epochs, workers):
    monkeypatch.setattr('time.sleep', lambda _: None)  # mmengine pauses between epochs
    data, val, metric = OnDisk(tmp_path / 'train', 8), OnDisk(tmp_path / 'val', 4), Seen()
    pending = [KeyboardInterrupt]

    def interrupt(runner):
        if pending:
            raise pending.pop()

    given = validation(val, metric, num_workers=workers, persistent_workers=bool(workers))
    given.update(train_dataloader=loader(data), epochs=epochs, val_interval=1)
    run = build('toy', [*ALL_HOOKS, Call(after_val_epoch=interrupt)], work_dir=tmp_path, **given)
    with pytest.raises(KeyboardInterrupt):
        run.runner.train()
    data.damage(7)
    val.damage(1)
    run.runner.train()
    assert metric.seen[-1] == [0, 2, 3] and run.events('data', 'partial_score')[-1]['scored'] == 3
    assert any(file_name(7) in event['message'] for event in run.events('data', 'leave_out'))


def test_a_test_within_training_leaves_saving_safe(tmp_path):
    def fill_disk(runner):
        if runner.epoch == 1:
            raise OSError(errno.ENOSPC, 'No space left on device')

    hook = Call(before_train_epoch=lambda runner: runner.test(), before_save_checkpoint=fill_disk)
    given = dict(iters=1, epochs=2, val=dict(length=2), **saving(max_keep_ckpts=1))
    with pytest.raises(OSError):
        build('toy', [*ALL_HOOKS, hook], work_dir=tmp_path, **given).runner.train()
    assert (tmp_path / 'epoch_1.pth').exists()


@pytest.mark.parametrize('clone', [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_made_in_validation_has_its_own_methods(train, tmp_path, clone):
    copies = []

    def take(runner):
        copies.append(clone((runner.model, runner.val_evaluator, runner.val_dataloader)))

    given = validation(OnDisk(tmp_path, 2), Seen())
    train('toy', [*ALL_HOOKS, Call(after_val_iter=take)], iters=1, **given)
    for owner, name in zip(copies[0], ('val_step', 'evaluate', '_get_iterator')):
        assert getattr(owner, name).__self__ is owner


class WithDict(ValLoop):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.evaluator = dict(only=self.evaluator)

    def run(self):
        self.runner.call_hook('before_val')
        for batch in self.dataloader:
            self.evaluator['only'].process(self.runner.model.val_step(batch), batch)
        self.runner.call_hook('after_val_epoch', metrics=self.evaluator['only'].evaluate(4))
        self.runner.call_hook('after_val')


def test_a_loop_with_a_dict_of_evaluators_scores_all_samples_or_none(train, tmp_path):
    dataset, metric = OnDisk(tmp_path, 4), Seen()
    damage = Call(before_val=lambda runner: dataset.damage(*[1] * (runner.epoch == 2)))
    given = dict(validation(dataset, metric), val_cfg=dict(type=WithDict))
    with pytest.raises(TrainingStopped, match=file_name(1)):
        train('toy', [*ALL_HOOKS, damage], iters=1, epochs=2, **given)
    assert metric.seen == [[0, 1, 2, 3]]
