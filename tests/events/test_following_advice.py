"""Each line or command that a run advises is pasted into that run, and the fault is gone."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from mmoom import TrainingStopped
from mmoom.cli import main
from mmoom.commands.config import parse_options
from mmoom.commands.report.runs import find_runs
from mmoom.commands.report.write import write_report
from tests.commands.fit.configs import choices_in, train_with, write_config
from tests.support import amp, card, faults
from tests.support.resumable import RESUME, Kill, Setup
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call
from tests.support.small import guard_for, network

GUARD = dict(type='mmoom.GuardHook')


def advised(run, pattern):
    """The match in the report's steps, which the log must have too."""
    (report,) = find_runs(Path(run.runner.log_dir))
    (found,) = filter(None, (re.search(pattern, step) for step in report.advice.next_steps()))
    assert found[0] in run.log
    return found[1]


def options_in(line):
    return parse_options(shlex.split(line))


@pytest.mark.parametrize('entry', [DIVERGENCE, dict(DIVERGENCE, lr_scale=2.0), GUARD], ids=str)
def test_the_advised_rate_trains_without_a_rewind(train, entry):
    def ruin_at_a_high_rate(runner):
        optimizer, step = runner.optim_wrapper.optimizer, runner.optim_wrapper.optimizer.step

        def ruining_step():
            step()
            if runner.iter % 12 == 11 and optimizer.param_groups[0]['lr'] > 7e-4:
                runner.model.head.weight.data.fill_(float('inf'))

        optimizer.step = ruining_step

    settings = dict(iters=38, batch=4, changes=dict(depth=1))
    run = train('toy', [entry, Call(before_train=ruin_at_a_high_rate)], **settings)
    change = eval(f'dict({advised(run, "set `(.*)` in the config.s DivergenceHook or GuardHook")})')
    again = train('toy', [{**entry, **change}, Call(before_train=ruin_at_a_high_rate)], **settings)
    assert run.events('divergence', 'rewind') and not again.events('divergence', 'rewind')


def test_the_advised_hook_skips_the_spike(train):
    settings = dict(iters=14, changes=dict(frozen_norm=True, depth=1))
    settings.update(dataset=dict(faults={25: 'bright'}))
    line = advised(train('toy', ALL_HOOKS, **settings), 'add to custom_hooks: (.*)')
    again = train('toy', [*ALL_HOOKS, eval(line)], **settings)
    assert [event['action'] for event in again.events('divergence')][:1] == ['skip']


def test_the_advised_validation_batch_is_not_split(train):
    def run(batch):
        hooks = [*ALL_HOOKS, faults.AtMostInValidation(2)]
        return train('toy', hooks, iters=1, val=dict(batch=batch))

    options = options_in(advised(run(4), '--cfg-options (.*)'))
    assert not run(options['val_dataloader.batch_size']).events('oom')


def test_the_advised_precision_does_not_overflow(train, monkeypatch):
    amp.enable(monkeypatch)

    def run(**options):
        too_large = faults.Inject('backbone.0.0', range(10), lambda value: value * 1e6 / 1e6)
        optim = dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=1.0), **options)
        return train('toy', [*ALL_HOOKS, too_large], iters=10, optim=optim, changes=dict(depth=1))

    options = options_in(advised(run(), '--cfg-options (.*)'))
    assert not run(dtype=options['optim_wrapper.dtype']).events('non_finite')


def test_the_advised_share_trains_on_without_the_bad_samples(train):
    settings = dict(iters=40, batch=4, changes=dict(depth=1))
    settings.update(dataset=faults.unreadable(range(5, 160, 4)))
    with pytest.raises(TrainingStopped) as stop:
        train('toy', [GUARD], **settings)
    share = float(re.search(r'max_share\D*(\d\.\d+)', str(stop.value))[1])
    beside = dict(type='mmoom.NaNSkipHook', max_share=share)
    assert train('toy', [GUARD, beside], **settings).runner.iter == 40


@card.sized_for_the_cpu
def test_after_mmoom_fit_no_batch_is_split(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr('mmengine.runner.runner.collect_env', dict)
    hooks = [dict(GUARD, memory_limit='2MiB')]
    path = write_config(tmp_path, batch=32, dataset=dict(length=32), custom_hooks=hooks)
    path.write_text(path.read_text().replace("'ERROR'", "'INFO'"))
    command = advised(train_with(path, {}), '`mmoom (fit CONFIG)`')
    capsys.readouterr()
    assert main([str(path) if word == 'CONFIG' else word for word in command.split()]) == 0
    options = {**choices_in(capsys.readouterr().out)[0], 'work_dir': str(tmp_path / 'again')}
    assert not train_with(path, options).events('oom')


def test_the_advised_resume_ends_with_the_weights_of_a_run_that_never_stopped(tmp_path):
    setup, folder = Setup(epochs=1), tmp_path / 'run'
    with pytest.raises(SystemExit):
        setup.train(folder, [RESUME], {('step', 3): Kill()})
    assert '--resume goes on' in write_report(folder)
    assert setup.train(folder, [RESUME], resume=True).outcome == setup.train(tmp_path).outcome


def test_a_loop_without_a_config_is_given_no_command_that_needs_one(tmp_path):
    model, rows = network(), torch.ones(2, 16)
    guard = guard_for(model, log_dir=tmp_path)
    for batch in (rows, rows.index_fill(0, torch.tensor([1]), float('nan')), rows):
        guard.step(lambda x: model(x).sum(), batch)
    summary = write_report(tmp_path)
    assert 'Fix or remove' in summary and 'CONFIG' not in summary
