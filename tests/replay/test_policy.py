import pytest

from mmoom import NaNSkipHook, TrainingStopped
from mmoom.replay.step_file import read_contents
from tests.support import faults
from tests.support.runs import assert_same

NANS = dict(dataset=dict(faults=dict.fromkeys(range(4, 16), 'nan')), iters=8)


def saved_in(folder):
    return {path.stem: path for path in sorted(folder.glob('*/mmoom/replay/*.step'))}


def test_the_first_three_skips_and_the_stop_are_saved_with_the_earlier_state(train, tmp_path):
    with pytest.raises(TrainingStopped):
        train('toy', [dict(type='NaNSkipHook', max_consecutive=6)], work_dir=tmp_path, **NANS)
    files = saved_in(tmp_path)
    assert list(files) == [f'iter_{at}_rank0' for at in (3, 4, 5, 8)]
    saved, expected = read_contents(files['iter_8_rank0'])['tensors'], train('toy', iters=2).weights
    assert_same({name: saved[name] for name in expected}, expected)


def test_within_the_limit_the_step_that_stops_the_run_comes_first(train, tmp_path):
    train('toy', [dict(type='NaNSkipHook')], work_dir=tmp_path / 'a', **NANS)
    limit = int(2.5 * saved_in(tmp_path / 'a')['iter_3_rank0'].stat().st_size)
    hook = dict(type='NaNSkipHook', max_consecutive=6, replay_limit=limit)
    with pytest.raises(TrainingStopped):
        train('toy', [hook], work_dir=tmp_path / 'b', **NANS)
    assert list(saved_in(tmp_path / 'b')) == ['iter_3_rank0', 'iter_8_rank0']


def test_a_limit_of_zero_saves_nothing(train, tmp_path):
    run = train('toy', [dict(type='NaNSkipHook', replay_limit=0)], work_dir=tmp_path, **NANS)
    assert not saved_in(tmp_path) and 'replay' not in run.log.split('Hooks will be')[-1]


def test_a_folder_that_cannot_be_written_does_not_end_the_run(train, monkeypatch):
    def full(*_):
        raise OSError('No space left on device')

    monkeypatch.setattr('zipfile.ZipFile.writestr', full)
    run = train('toy', [dict(type='NaNSkipHook')], **NANS)
    assert run.runner.iter == 8 and 'could not save the step' in run.log


def test_a_users_error_is_saved_and_reaches_them_unchanged(train, tmp_path):
    hooks = [dict(type='NaNSkipHook'), faults.Inject('head', [2], lambda _: {}['missing'])]
    with pytest.raises(KeyError, match='missing'):
        train('toy', hooks, work_dir=tmp_path)
    assert list(saved_in(tmp_path)) == ['iter_3_rank0']


@pytest.mark.parametrize('limit', [-1, 'much', 1.5, None])
def test_a_wrong_limit_is_refused_at_once(limit):
    with pytest.raises(ValueError, match=r'replay_limit must be|not an amount'):
        NaNSkipHook(replay_limit=limit)
