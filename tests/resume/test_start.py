"""Which checkpoint a new process takes."""

import itertools
from dataclasses import replace

import pytest

from mmoom import ResumeHook, TrainingStopped
from tests.support.resumable import RESUME, Kill, Setup, events_in
from tests.support.runs import Call

SETUP = Setup(epochs=2, checkpoint=dict(save_best=None))


@pytest.fixture
def new_process(monkeypatch):
    def start(**environ):
        module = 'mmoom.integrations.mmengine.resume.start'
        monkeypatch.setattr(f'{module}._RUNS_IN_THIS_PROCESS', itertools.count())
        for name, value in environ.items():
            monkeypatch.setenv(name, value)

    return start


def stop_at(step, folder, **arguments):
    with pytest.raises(SystemExit):
        SETUP.train(folder, [RESUME], {('step', step): Kill()}, **arguments)


class Crash(Exception):
    @classmethod
    def now(cls):
        raise cls


@pytest.mark.parametrize('count', ['SLURM_RESTART_COUNT', 'TORCHELASTIC_RESTART_COUNT'])
def test_a_launchers_restart_resumes_unasked(tmp_path, stock, new_process, count):
    new_process(SLURM_JOB_ID='7')
    stop_at(7, tmp_path)
    new_process(**{count: '1'})
    result = SETUP.train(tmp_path, [RESUME])
    assert (result.counts['step'], result.outcome) == (3, stock(SETUP))
    first = min(folder.name for folder in tmp_path.glob('2*'))
    assert [event['continues'] for event in events_in(tmp_path, 'resume')] == [first]


def test_a_restart_goes_on_from_the_newest_file_and_not_the_named_one(tmp_path, new_process):
    SETUP.train(tmp_path / 'earlier', [RESUME])
    arguments = dict(resume=True, load_from=str(tmp_path / 'earlier' / 'epoch_1.pth'))
    new_process()
    stop_at(3, tmp_path, **arguments)
    new_process(TORCHELASTIC_RESTART_COUNT='1')
    assert SETUP.train(tmp_path, [RESUME], **arguments).counts['step'] == 2


@pytest.mark.parametrize('has_begun', [True, False])
def test_a_restart_never_takes_an_earlier_runs_checkpoint(tmp_path, new_process, has_begun):
    new_process(SLURM_JOB_ID='6')
    SETUP.train(tmp_path, [RESUME])
    if has_begun:
        new_process(SLURM_JOB_ID='7')
        with pytest.raises(Crash):
            SETUP.train(tmp_path, [RESUME], {('step', 2): Crash.now})
    new_process(SLURM_JOB_ID='7', SLURM_RESTART_COUNT='1')
    assert SETUP.train(tmp_path, [RESUME]).counts['step'] == 10


@pytest.mark.parametrize(('launcher', 'count', 'steps'), [('a', '0', 3), ('b', '1', 10)])
def test_torchrun_is_known_by_its_folder(tmp_path, new_process, launcher, count, steps):
    """It counts no restart when a node joins. Another one may have failed before it trained."""
    new_process(TORCHELASTIC_RUN_ID='none', TORCHELASTIC_ERROR_FILE='a/attempt_0/0/error.json')
    stop_at(7, tmp_path)
    errors = f'{launcher}/attempt_{count}/0/error.json'
    new_process(TORCHELASTIC_ERROR_FILE=errors, TORCHELASTIC_RESTART_COUNT=count)
    assert SETUP.train(tmp_path, [RESUME]).counts['step'] == steps


def test_a_restart_keeps_to_the_earlier_file_that_the_user_went_back_to(tmp_path, new_process):
    SETUP.train(tmp_path, [RESUME])
    arguments = dict(resume=True, load_from=str(tmp_path / 'epoch_1.pth'))
    new_process(SLURM_JOB_ID='7')
    with pytest.raises(Crash):
        SETUP.train(tmp_path, [RESUME], {('step', 2): Crash.now}, **arguments)
    new_process(SLURM_RESTART_COUNT='1')
    assert SETUP.train(tmp_path, [RESUME], **arguments).counts['step'] == 5


def test_a_work_folder_that_was_moved(tmp_path):
    stop_at(7, tmp_path / 'old')
    (tmp_path / 'old').rename(tmp_path / 'new')
    assert SETUP.train(tmp_path / 'new', [RESUME], resume=True).counts['step'] == 3


def test_a_file_without_the_optimizer_gives_way_to_a_whole_one(tmp_path, stock):
    setup = Setup(epochs=2, checkpoint=dict(save_optimizer=False))
    with pytest.raises(Crash):
        setup.train(tmp_path, [RESUME], {('step', 7): Crash.now})
    assert setup.train(tmp_path, [RESUME], resume=True).outcome == stock(setup)


def test_a_run_that_the_user_starts_without_resume_starts_anew(tmp_path):
    stop_at(7, tmp_path)
    assert SETUP.train(tmp_path, [RESUME]).counts['step'] == 10


DAMAGES = dict(
    cut=lambda data: data[: len(data) // 2],
    empty=lambda data: b'',
    zeros=lambda data: data[:2000] + bytes(20_000) + data[22_000:],
)


@pytest.mark.parametrize('damage', [*DAMAGES, 'missing'])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, stock, damage):
    stop_at(7, tmp_path)
    newest = tmp_path / 'mmoom_resume.pth'
    if damage == 'missing':
        newest.unlink()
    else:
        newest.write_bytes(DAMAGES[damage](newest.read_bytes()))
    result = SETUP.train(tmp_path, [RESUME], resume=True)
    assert (result.counts['step'], result.outcome) == (5, stock(SETUP))
    [event] = events_in(tmp_path, 'checkpoint/fall_back')
    assert str(newest) in event['message'] and event['checkpoint'].endswith('epoch_1.pth')


def test_a_file_that_may_be_another_runs_is_only_named(tmp_path):
    SETUP.train(tmp_path)
    (tmp_path / 'epoch_2.pth').write_bytes(b'PK')
    with pytest.raises(TrainingStopped, match=r'epoch_2.pth, is cut short.*whole: epoch_1.pth'):
        SETUP.train(tmp_path, [RESUME], resume=True)


def test_the_clock_keeps_one_file_and_waits_for_an_update(tmp_path, stock):
    setup = Setup(epochs=1, batches=9, accumulate=2, checkpoint=None)
    hook = dict(RESUME, interval=1e-9)
    with pytest.raises(Crash):
        setup.train(tmp_path, [hook], {('step', 6): Crash.now})
    assert [file.name for file in tmp_path.glob('*.pth*')] == ['mmoom_resume.pth']
    result = setup.train(tmp_path, [hook], resume=True)
    assert (result.counts['step'], result.outcome) == (5, stock(setup))
    assert not [*tmp_path.glob('*.pth*'), *tmp_path.glob('last_checkpoint')]


def test_the_clock_never_saves_spoiled_weights_over_sound_ones(tmp_path):
    setup = Setup(epochs=1, checkpoint=None)

    def spoil(runner):
        if runner.iter == 2:
            runner.model.body[0].weight.data.fill_(float('nan'))

    hook = dict(RESUME, interval=1e-9)
    spoiled = replace(setup, user_hooks=lambda: [Call(before_train_iter=spoil)])
    with pytest.raises(Crash):
        spoiled.train(tmp_path, [hook], {('step', 5): Crash.now})
    assert setup.train(tmp_path, [hook], resume=True).counts['step'] == 3


def test_a_full_disk_ends_no_training(tmp_path, stock, monkeypatch):
    setup = Setup(epochs=1, checkpoint=None)
    expected = stock(setup)

    def fail(*_, **__):
        raise OSError(28, 'No space left on device')

    for name in ('torch.save', 'pathlib.Path.write_text'):
        monkeypatch.setattr(name, fail)
    assert setup.train(tmp_path, [dict(RESUME, interval=1e-9)]).outcome == expected


@pytest.mark.parametrize(
    'wrong', [dict(interval=0), dict(interval='5min'), dict(deadline=None), dict(max_restarts=1.5)]
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ResumeHook(**wrong)
