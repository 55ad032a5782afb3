"""The report starts with how the run ended."""

import gc
import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from mmoom import TrainingStopped
from mmoom.commands.report.write import PAGE_NAME, write_report
from mmoom.events import file as events
from tests.commands.report.sample_run import events_of
from tests.support import faults, runs
from tests.support.runs import ALL_HOOKS, Call
from tests.support.small import guard_for, network
from tools.stacks import ROOT, one_thread_environ

alone_or_together = pytest.mark.parametrize(
    'hooks', [ALL_HOOKS, ALL_HOOKS[:1], ALL_HOOKS[2:]], ids=['all', 'nan_skip', 'memory_leak']
)


def ending(folder):
    """Only a run that finished is called free of faults."""
    summary = write_report(folder)
    first = summary.splitlines()[1].strip()
    assert first.startswith('Finished') or 'No faults' not in summary
    return first


def raising(error, at=2):
    def stage(runner):
        if runner.iter == at:
            raise error

    return stage


@alone_or_together
def test_a_run_that_finished(train, tmp_path, hooks):
    train('toy', hooks, work_dir=tmp_path, val=dict(length=2))
    assert ending(tmp_path) == 'Finished after iteration 4.'
    assert 'No faults.' in write_report(tmp_path)


@alone_or_together
@pytest.mark.parametrize(
    ('stage', 'at'),
    [('before_train', 0), ('after_train_iter', 2), ('after_val_epoch', 4), ('after_run', 4)],
)
def test_a_crash_outside_the_step(train, tmp_path, hooks, stage, at):
    error = KeyError('iscrowd')
    crash = Call('LOWEST', **{stage: raising(error, at)})
    with pytest.raises(KeyError) as raised:
        train('toy', [*hooks, crash], work_dir=tmp_path, val=dict(length=2))
    assert raised.value is error
    when = f'after iteration {at}' if at else 'before the first iteration ended'
    assert ending(tmp_path).startswith(f"Crashed {when}: KeyError: 'iscrowd' ({__file__}, line")
    assert 'iscrowd' in (tmp_path / PAGE_NAME).read_text(encoding='utf-8')


def test_a_crash_in_the_step(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train('toy', [*ALL_HOOKS, faults.Inject('head', {2}, lambda _: 1 / 0)], work_dir=tmp_path)
    assert ending(tmp_path).startswith('Crashed after iteration 2: ZeroDivisionError')


def test_a_crash_while_loading(train, tmp_path):
    with pytest.raises(OSError):
        train('toy', ALL_HOOKS, work_dir=tmp_path, load_from=str(tmp_path / 'absent.pth'))
    assert ending(tmp_path).startswith('Crashed') and 'absent.pth' in ending(tmp_path)


@alone_or_together
def test_a_crash_while_the_weights_are_initialised(tmp_path, hooks):
    run = runs.build('toy', hooks, work_dir=tmp_path)
    run.model.init_weights = lambda: {}['pretrained']
    with pytest.raises(KeyError):
        run.runner.train()
    assert ending(tmp_path).startswith('Crashed before the first iteration ended: KeyError')


def test_a_test_that_finishes_does_not_hide_the_trainings_crash(tmp_path):
    crash = Call(after_train_iter=raising(KeyError('boom')))
    run = runs.build('toy', [*ALL_HOOKS, crash], work_dir=tmp_path, val=dict(length=2))
    run.runner.test()
    assert ending(tmp_path) == 'Finished its evaluation.'
    with pytest.raises(KeyError):
        run.runner.train()
    run.runner.test()
    assert ending(tmp_path).startswith('Crashed after iteration 2')


@pytest.mark.parametrize('error', [KeyboardInterrupt(), SystemExit(3)], ids=['ctrl_c', 'exit'])
def test_a_run_that_was_interrupted(train, tmp_path, error):
    with pytest.raises(type(error)):
        train('toy', [*ALL_HOOKS, Call(after_train_iter=raising(error))], work_dir=tmp_path)
    assert ending(tmp_path).startswith(f'Interrupted after iteration 2: {type(error).__name__}')


def test_a_run_that_mmoom_stopped(train, tmp_path):
    hook, poisoned = dict(type='NaNSkipHook', max_consecutive=2), dict.fromkeys(range(2, 8), 'nan')
    with pytest.raises(TrainingStopped):
        train('toy', [hook], work_dir=tmp_path, dataset=dict(faults=poisoned))
    assert ending(tmp_path).startswith('Stopped at iteration')


def test_a_run_that_is_still_running(train, tmp_path):
    seen = []
    look = Call(before_train_iter=lambda runner: runner.iter == 3 and seen.append(ending(tmp_path)))
    train('toy', [*ALL_HOOKS, look], work_dir=tmp_path)
    assert seen == [f'Still running, as process {os.getpid()}.']


def die(folder):
    kill = Call(before_val=lambda _: os.kill(os.getpid(), signal.SIGKILL))
    runs.train('toy', [*ALL_HOOKS, kill], work_dir=folder, val=dict(length=2))


def test_a_run_that_was_killed_is_called_so_only_on_its_own_machine(in_own_process, tmp_path):
    in_own_process(f'import sys, {__name__} as test; test.die(sys.argv[1])', tmp_path)
    assert ending(tmp_path).startswith('Killed')

    [file] = tmp_path.glob('*/mmoom/events*')
    start, *rest = map(json.loads, file.read_text().splitlines())
    for change, words in [
        (dict(pid=os.getpid()), 'Killed'),  # another process has got its number
        (dict(host='node7'), 'No end is recorded: it is still running on node7, or was killed.'),
    ]:
        changed = dict(start, process={**start['process'], **change})
        file.write_text('\n'.join(map(json.dumps, [changed, *rest])))
        assert ending(tmp_path).startswith(words)


def test_one_ranks_crash_comes_before_the_stop_that_it_caused(tmp_path):
    events_of(tmp_path).write('error', 'train', 5, 'stop', message='rank 1 failed')
    events_of(tmp_path).write('run', 'train', 4, 'end', how='stopped')
    events_of(tmp_path, rank=1).write('run', 'train', 4, 'end', how='crashed', error='KeyError')
    assert ending(tmp_path) == 'Crashed on rank 1 after iteration 4: KeyError'


def test_events_from_before_ends_were_recorded_claim_none(tmp_path):
    events_of(tmp_path).write('loss', 'train', 5, 'sample', loss=1.0)
    assert ending(tmp_path) == 'How it ended is not recorded.'


def test_events_that_could_not_be_written_are_not_taken_for_no_faults(train, tmp_path, monkeypatch):
    monkeypatch.setattr(events, 'MAX_FILE_BYTES', 2**20 + 1000)
    train('toy', ALL_HOOKS, iters=8, work_dir=tmp_path, dataset=dict(faults={13: 'nan'}))
    summary = write_report(tmp_path)
    assert 'that the run could not write' in summary and 'No faults' not in summary


def test_a_guard_records_an_error_until_its_loop_goes_on(tmp_path):
    model, rows = network(), torch.ones(2, 16)
    guard = guard_for(model, log_dir=tmp_path)
    guard.step(lambda x: model(x).sum(), rows)
    with pytest.raises(ZeroDivisionError):
        guard.step(lambda x: 1 / 0, rows)
    assert ending(tmp_path).startswith('Crashed after iteration 1: ZeroDivisionError')
    guard.step(lambda x: model(x).sum(), rows)
    assert ending(tmp_path).startswith('Still running')
    del guard
    gc.collect()
    assert ending(tmp_path).startswith('Ended after iteration 2.')


@pytest.mark.parametrize(
    ('last_line', 'words'),
    [
        ('', 'Ended after'),
        ('sys.exit(1)', 'Ended after'),
        ('{}["iscrowd"]', 'Crashed after iteration 1'),
    ],
)
@pytest.mark.process
def test_a_guard_records_how_its_process_ended(tmp_path, last_line, words):
    script = (
        'import sys, torch, mmoom\n'
        'model = torch.nn.Linear(1, 1)\n'
        'guard = mmoom.Guard(model, torch.optim.SGD(model.parameters(), 1), log_dir=sys.argv[1])\n'
        f'guard.step(lambda x: model(x).sum(), torch.ones(2, 1))\n{last_line}'
    )
    subprocess.call([sys.executable, '-c', script, tmp_path], cwd=ROOT, env=one_thread_environ())
    assert ending(tmp_path).startswith(words)
