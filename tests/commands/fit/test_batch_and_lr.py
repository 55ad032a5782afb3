import subprocess

import pytest

from mmoom.commands.config import command_line, parse_options
from mmoom.commands.fit.batch_and_lr import BatchAndLR


def recipe(gpus=1, **more):
    config = dict(
        model={},
        train_dataloader=dict(batch_size=8),
        train_cfg=dict(max_epochs=12),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.02), accumulative_counts=2),
    )
    return BatchAndLR({**config, **more}, gpus)


def test_the_effective_batch_is_kept_by_a_divisor():
    assert [recipe().largest_divisor(most) for most in (1, 7, 8, 99)] == [1, 4, 8, 16]
    assert list(recipe().options_for(4, False).values()) == [4, 4, 0.02]


def test_the_learning_rate_follows_an_effective_batch_that_changes():
    assert list(recipe().options_for(7, False).values()) == pytest.approx([7, 2, 0.02 * 14 / 16])


def test_auto_scale_lr_is_applied_for_all_gpus_and_turned_off():
    options = recipe(4, auto_scale_lr=dict(enable=True, base_batch_size=16)).options_for(2, False)
    assert list(options.values()) == [2, 8, 0.04, False]


def test_what_counts_iterations_is_stretched_and_what_counts_epochs_is_not():
    options = recipe(
        train_cfg=dict(max_iters=100, val_interval=10, dynamic_intervals=[(90, 5)]),
        param_scheduler=[
            dict(type='LinearLR', by_epoch=False, begin=0, end=20),
            dict(type='MultiStepLR', milestones=[8, 11]),
            dict(type='ExponentialLR', by_epoch=False, gamma=0.25),
        ],
        default_hooks=dict(checkpoint=dict(by_epoch=False, interval=50)),
    ).options_for(4, False)
    assert command_line([], options).split()[4:] == [
        'train_cfg.max_iters=200',
        'train_cfg.val_interval=20',
        "'train_cfg.dynamic_intervals=[[180,10]]'",
        'param_scheduler.0.end=40',
        'default_hooks.checkpoint.interval=100',
        'param_scheduler.2.gamma=0.5',
    ]


def test_a_shell_reads_the_users_options_back_as_they_were_typed():
    given = ["data_root=/my data/it's $HOME `id`; *", 'sizes=[(1,2)]']
    line = command_line([*given, 'lr=1'], dict(lr=1e-05))
    words = subprocess.check_output(['sh', '-c', f'printf "%s\\n" {line}'], text=True).splitlines()
    assert words == ['--cfg-options', *given, 'lr=1e-05']
    assert parse_options(words[-1:]) == dict(lr=1e-05)
