"""What users have stored must open whole in every later release. Never edit these samples."""

import json
import random
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from mmoom import Guard
from mmoom.cli import main
from mmoom.commands.report.write import write_report
from mmoom.events.file import read_events
from mmoom.resume.run_record import RunRecord
from tests.commands.fit.configs import write_config
from tests.support.resumable import RESUME, Kill, Setup, events_in
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ('name', 'words'),
    [
        ('events_v1.jsonl', ['image_0007.png', 'model.head.history', 'recompute']),
        ('events_v1_rarer.jsonl', ['fp32', 'split', 'CPU', 'stopped']),
        ('events_v1_with_divergence.jsonl', ['image_0023.png', 'rewound', 'lr_scale=0.5', 'took']),
    ],
)
def test_events_of_version_1_are_read_and_reported(tmp_path, name, words):
    sample = HERE / name
    assert list(read_events(sample)) == [
        json.loads(line) for line in sample.read_text().splitlines()
    ]
    (tmp_path / 'mmoom').mkdir()
    shutil.copy(sample, tmp_path / 'mmoom' / 'events_rank0.jsonl')
    summary = write_report(tmp_path)
    assert [word for word in words if word in summary] == words


def resumed_with(state, train, tmp_path):
    """The run, and the state in the checkpoint that it writes before it has trained any further."""
    hooks = [*ALL_HOOKS, dict(type='CheckpointHook', by_epoch=False, interval=1)]
    train('toy', hooks, iters=1, work_dir=tmp_path)
    checkpoint = torch.load(tmp_path / 'iter_1.pth', weights_only=False)
    torch.save({**checkpoint, 'mmoom': state}, tmp_path / 'stored.pth')
    saved = {}

    def save(runner):
        runner.call_hook('before_save_checkpoint', checkpoint=saved)

    resume = dict(resume=True, load_from=str(tmp_path / 'stored.pth'))
    hooks = [*ALL_HOOKS, *[DIVERGENCE] * ('divergence' in state), Call(before_train_epoch=save)]
    run = train('toy', hooks, iters=2, **resume)
    return run, saved['mmoom']


def sample(name):
    return json.loads((HERE / f'{name}.json').read_text())


@pytest.mark.parametrize(
    ('stored', 'expected'),
    [
        ('state_v1', 'state_v2'),
        ('state_v2', 'state_v2'),
        ('state_v1_with_plans', 'state_v2_with_plans'),
        ('state_v2_with_plans', 'state_v2_with_plans'),
        ('state_v2_with_offloading', 'state_v2_with_offloading'),
        ('state_v2_with_divergence', 'state_v2_with_divergence'),
    ],
)
def test_checkpoint_state_is_taken_back_whole(train, tmp_path, stored, expected):
    state = resumed_with(sample(stored), train, tmp_path)[1]
    assert json.loads(json.dumps(state)) == sample(expected)


@pytest.mark.parametrize('stored', ['guard_state_v1', 'guard_state_v2'])
def test_a_guards_state_is_taken_back_whole(stored):
    model = torch.nn.Linear(1, 1)
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))
    guard.load_state_dict(sample(stored))
    assert guard.state_dict() == sample('guard_state_v2')


@pytest.mark.only_on('cpu', reason="the sample has no GPU's RNG state")
def test_resume_hooks_state_of_version_1_is_taken_up(tmp_path):
    setup = Setup(epochs=2, workers=1)
    with pytest.raises(SystemExit):
        setup.train(tmp_path, [RESUME], {('step', 7): Kill()})
    checkpoint = torch.load(tmp_path / 'mmoom_resume.pth', weights_only=False)
    checkpoint['mmoom_resume'] = torch.load(HERE / 'resume_v1.pth', weights_only=False)
    torch.save(checkpoint, tmp_path / 'mmoom_resume.pth')
    assert setup.train(tmp_path, [RESUME], resume=True).counts['step'] == 3
    assert [event['action'] for event in events_in(tmp_path, 'resume')] == ['exact']
    # The weights can't be compared, since each version of torch draws its own numbers.
    at_the_end = random.getstate()
    setup.train(tmp_path / 'stock')
    assert random.getstate() == at_the_end


def test_a_runs_record_of_version_1_is_read_whole(tmp_path):
    shutil.copy(HERE / 'run_record_v1.json', tmp_path / 'mmoom_resume.json')
    assert dict(asdict(RunRecord.read(tmp_path)), version=1) == sample('run_record_v1')


def test_a_saved_step_of_version_1_is_replayed(tmp_path, capsys):
    config = ['--config', str(write_config(tmp_path)), '--cfg-options', 'model.depth=1']
    assert main(['replay', str(HERE / 'step_v1.step'), *config]) == 0
    said = capsys.readouterr().out
    assert 'The fault came back' in said and 'The sample: data/image_0003.png.' in said


def test_state_from_a_newer_release_is_passed_over_with_a_warning(train, tmp_path):
    run, _ = resumed_with(dict(version=3), train, tmp_path)
    assert run.runner.iter == 2 and 'upgrade mmoom' in run.log
