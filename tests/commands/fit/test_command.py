"""`mmoom fit`, checked by training with its answer."""

import math
import re

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, MODELS

from mmoom.cli import main
from mmoom.memory.host_limits import HostLimits, Room
from tests.commands.fit.configs import choices_in, largest_in, train_with, write_config
from tests.support import amp, card, devices
from tests.support.excluding import hook, loading, sets_without
from tests.support.runs import assert_same
from tests.support.toy import Toy

BATCH = 'train_dataloader.batch_size'
ADAMW = dict(type='OptimWrapper', optimizer=dict(type='AdamW', lr=1e-4))


@MODELS.register_module(force=True)
class Weighty(Toy):
    """Has 1 MiB more of weights."""

    def __init__(self):
        super().__init__()
        self.extra = torch.nn.Parameter(torch.zeros(2**18))

    def forward(self, *args, **kwargs):
        return dict(loss_extra=self.extra.sum(), **super().forward(*args, **kwargs))


@MODELS.register_module(force=True)
class Faulty(Toy):
    def forward(self, *args, **kwargs):
        raise IndexError('a bug')


@pytest.fixture
def fit(capsys, monkeypatch):
    monkeypatch.setattr('mmengine.runner.runner.collect_env', dict)

    def call(path, *arguments, status=0):
        capsys.readouterr()
        assert main(['fit', str(path), *arguments]) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


def assert_fits_and_is_close(path, answer, limit):
    largest, options = largest_in(answer), choices_in(answer)[-1]
    assert options[BATCH] == largest
    options['train_cfg.max_epochs'] = 2  # the first has few steps with the optimizer's state
    assert not train_with(path, options, limit).events('oom')
    too_large = math.floor(largest / 0.85) + 1
    assert train_with(path, {**options, BATCH: too_large}, limit).events('oom')


@pytest.mark.parametrize(
    ('model', 'limit'),
    [pytest.param('retinanet', '20MiB', marks=pytest.mark.quick), ('yolov7', '16MiB')],
)
@card.sized_for_the_cpu
def test_a_detector_trains_at_the_answer_and_not_far_above(tmp_path, fit, model, limit):
    # yolov5_collate stacks its images, so they must have one size.
    length, sizes = (12, {}) if model == 'yolov7' else (24, {13: 96})
    dataset = dict(length=length, size=64, sizes=sizes, crowds={length * 7 // 12: 30})
    path = write_config(tmp_path, model, batch=length, dataset=dataset)
    answer = fit(path, '--memory-limit', limit)
    assert 2 < largest_in(answer) < 10
    assert ('grows with the batch' in answer) == (model == 'yolov7')
    assert_fits_and_is_close(path, answer, limit)


@pytest.mark.slow
@card.sized_for_the_cpu
def test_a_batch_resize_is_measured_at_its_largest_size(tmp_path, fit):
    path = write_config(tmp_path, 'yolox', batch=2, dataset=dict(length=2, size=64))
    resize = 'model.data_preprocessor.batch_augments.0'
    path.write_text(path.read_text().replace("'interval': 2", "'interval': 1000"))
    assert largest_in(fit(path, '--memory-limit', '20MiB')) == 1
    small = f'{resize}.random_size_range=(64,64)'
    assert f"'{small}'" in fit(path, '--memory-limit', '20MiB', '--cfg-options', small)


@card.sized_for_the_cpu
def test_one_large_image_in_a_thousand_sets_the_answer(tmp_path, fit):
    path = write_config(tmp_path, dataset=dict(length=1000, size=8, sizes={777: 64}))
    answer = fit(path, '--memory-limit', '20MiB')
    path = write_config(tmp_path, dataset=dict(length=24, size=8, sizes={9: 64}))
    assert_fits_and_is_close(path, answer, '20MiB')


@card.sized_for_the_cpu
def test_optimizer_state_and_accumulated_gradients_count(tmp_path, fit):
    path = write_config(tmp_path, batch=32, optim_wrapper=ADAMW, dataset=dict(length=40))
    path.write_text(path.read_text().replace("'Toy'", "'Weighty'"))
    answer = fit(path, '--memory-limit', '10MiB')
    assert_fits_and_is_close(path, answer, '10MiB')
    assert largest_in(fit(path, '--memory-limit', '10MiB', '--gpus', '2')) < largest_in(answer)


@card.sized_for_the_cpu
def test_optimizer_state_counts_while_the_scaler_skips_updates(tmp_path, fit, monkeypatch):
    amp.enable(monkeypatch)
    answers = []
    for scale in (1.0, 2.0**60):
        wrapper = dict(ADAMW, type='AmpOptimWrapper', loss_scale=dict(init_scale=scale))
        path = write_config(tmp_path, batch=64, optim_wrapper=wrapper, dataset=dict(size=16))
        path.write_text(path.read_text().replace("'Toy'", "'Weighty'"))
        answers.append(largest_in(fit(path, '--memory-limit', '7MiB')))
    assert answers[0] == answers[1] < 64


@pytest.mark.parametrize('reduction', ['mean', 'sum'])
@card.sized_for_the_cpu
def test_the_printed_options_train_to_the_weights_of_the_recipe(tmp_path, fit, reduction):
    path = write_config(
        tmp_path,
        train_cfg=dict(by_epoch=False, max_iters=4),
        log_processor=dict(by_epoch=False),
        param_scheduler=[dict(type='MultiStepLR', by_epoch=False, milestones=[2])],
        auto_scale_lr=dict(enable=True, base_batch_size=4),
    )
    given = [f'model.reduction={reduction}', 'model.dropout=0', 'model.frozen_norm=True']
    given += ['optim_wrapper.optimizer.lr=0.01']
    given += ['optim_wrapper.optimizer.weight_decay=0.5', 'optim_wrapper.clip_grad.max_norm=0.1']
    options = choices_in(fit(path, '--memory-limit', '3MiB', '--cfg-options', *given))
    options = next(one for one in options if BATCH in one)
    assert options[BATCH] == 4
    original = choices_in('  --cfg-options ' + ' '.join(given))[0]
    assert_same(train_with(path, options).weights, train_with(path, original).weights, atol=1e-6)


@card.sized_for_the_cpu
def test_only_the_ema_hook_runs_and_nothing_is_written(tmp_path, fit, monkeypatch):
    calls = []

    @HOOKS.register_module(force=True)
    class Uploader(Hook):
        def before_run(self, runner):
            calls.append('upload')

    monkeypatch.setattr('mmengine.hooks.EMAHook.before_run', lambda *_: calls.append('ema'))
    monkeypatch.chdir(tmp_path)
    hooks = [dict(type='Uploader'), dict(type='EMAHook')]
    hooks += [dict(type='AutoBatchHook', memory_limit='3MiB')]
    path = write_config(tmp_path, custom_hooks=hooks, default_hooks={})
    assert 'of 3.0 MiB' in fit(path)
    assert calls == ['ema'] and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize('arguments', [[], ['--memory-limit', '1TiB']])
@pytest.mark.only_on('cpu', reason="it is about the host's memory")
def test_a_cpu_is_given_half_of_its_free_memory_at_most(tmp_path, fit, monkeypatch, arguments):
    room = Room(8 * 2**20, 2**30, "the cgroup's limit")
    monkeypatch.setattr(HostLimits, 'tightest', lambda *_: room)
    answer = fit(write_config(tmp_path), *arguments)
    assert "of 4.0 MiB (half of what is free of the cgroup's limit)" in answer
    assert largest_in(answer) < 16


def test_the_search_ends_at_the_size_of_the_dataset(tmp_path, fit):
    path = write_config(tmp_path, batch=2, dataset=dict(length=9, size=8))
    assert fit(path, '--memory-limit', '1GiB').startswith('Largest batch: 9 or more.')


@pytest.mark.parametrize(
    ('arguments', 'complaint'),
    [
        pytest.param(
            '--memory-limit 100KiB',
            'not even one sample fits in 100.0 KiB',
            marks=card.sized_for_the_cpu,
        ),
        ('--memory-limit lots', 'not an amount of memory'),
        ('--gpus 0', '--gpus must be 1 or more'),
        ('--cfg-options amp', 'KEY=VALUE'),
        ('--cfg-options a=[1,2', "can't read"),
        ('--cfg-options train_dataloader=None', 'has no train_dataloader'),
        ('--cfg-options train_dataloader.batch_size=0', 'batch_size must be'),
        ('--cfg-options train_dataloader.dataset.length=0', 'training set is empty'),
        ('--cfg-options model.type=Absent', 'Absent'),
        ('--cfg-options optim_wrapper.optimizer=SGD', 'optimizer.lr as a number'),
        ('--cfg-options model.type=Faulty', "can't be measured. IndexError: a bug (at "),
    ],
)
def test_input_that_cannot_be_used_is_named(tmp_path, fit, arguments, complaint):
    assert complaint in fit(write_config(tmp_path), *arguments.split(), status=2)


@pytest.mark.parametrize(
    'text, error', [('model = dict(', 'SyntaxError'), ('raise SystemExit(0)', 'SystemExit')]
)
def test_a_config_that_cannot_be_loaded_is_named(tmp_path, fit, text, error):
    (tmp_path / 'broken.py').write_text(text)
    assert f"broken.py can't be loaded. {error}" in fit(tmp_path / 'broken.py', status=2)


def test_a_folder_is_not_taken_for_a_missing_config(tmp_path, fit):
    assert 'is a folder' in fit(tmp_path, status=2)


def test_the_batch_that_is_said_to_train_exactly_does(tmp_path, fit):
    size, limit = (
        (32, '6MiB')
        if devices.name() == 'cpu'
        else (card.side(512), '60MiB' if devices.name() == 'simulated' else '1GiB')
    )
    path = write_config(tmp_path, batch=2, dataset=dict(length=48, size=size))
    answer = fit(path, '--memory-limit', limit)
    exact = int(re.search(r'With AutoBatchHook, a batch of (\d+)', answer)[1])
    assert exact > largest_in(answer) and 'times as long' in answer
    run = train_with(path, {BATCH: exact, 'train_cfg.max_epochs': 2}, limit)
    assert {event['exact'] for event in run.events('oom') if 'exact' in event} == {True}


@pytest.mark.parametrize('hook', [None, dict(type='mmoom.GuardHook', memory_limit='1GiB')])
@card.sized_for_the_cpu
def test_the_first_line_keeps_the_users_own_batch_and_weights(tmp_path, fit, hook):
    path = write_config(tmp_path, batch=12, dataset=dict(length=12), custom_hooks=hook and [hook])
    answer = fit(path, '--memory-limit', '4MiB')
    options = choices_in(answer)[0]
    assert largest_in(answer) < 12 and BATCH not in options
    run = train_with(path, options)
    assert run.events('oom', 'recompute')
    assert_same(run.weights, train_with(path, dict(custom_hooks=None)).weights)


@card.sized_for_the_cpu
def test_the_hook_is_not_offered_for_a_batch_that_it_would_split(tmp_path, fit):
    answer = fit(write_config(tmp_path, batch=64), '--memory-limit', '2MiB')
    assert BATCH in choices_in(answer)[0] and 'own batch' not in answer


def test_files_that_the_config_excludes_are_not_loaded(tmp_path, fit):
    whole, listed, _ = sets_without(tmp_path / 'set', 0, 1, 6)
    path = write_config(tmp_path, custom_hooks=[hook(listed)], **loading(whole))
    assert largest_in(fit(path, '--memory-limit', '1GiB')) == 7
