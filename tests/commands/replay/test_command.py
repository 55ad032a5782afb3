import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from mmengine.registry import MODELS

from mmoom.cli import main
from tests.commands.fit.configs import train_with, write_config
from tests.support import faults
from tests.support.data import file_name
from tests.support.toy import Toy


@MODELS.register_module(force=True)
class Buggy(Toy):
    """It has a bug that only sample 5 meets, and a mask that is infinite on purpose."""

    def __init__(self, bug):
        super().__init__()
        self.bug = bug

    def forward(self, inputs, data_samples, mode):
        losses = super().forward(inputs, data_samples, mode)
        is_met = inputs.new_tensor([sample.img_id == 5 for sample in data_samples])
        self.head.bias.masked_fill(self.head.bias == self.head.bias.max(), -torch.inf).softmax(0)
        size = self.head.bias.abs().sum() * (1 - is_met)
        if self.bug == 'chance':
            size = self.head.bias.abs().sum() * (torch.rand(()).to(size) > 0.3)
        if self.bug == 'error' and is_met.any():
            raise IndexError('no such class')
        return dict(losses, loss_size=(size.sqrt() if self.bug == 'sqrt' else -size.log()).mean())


@pytest.fixture
def replay(capsys):
    def run(*arguments, status=0):
        beside = Path(arguments[0]).with_name('config.py')
        arguments += ('--config', beside) * ('--config' not in arguments and beside.exists())
        capsys.readouterr()
        assert main(['replay', *map(str, arguments)]) == status, capsys.readouterr()
        return ''.join(capsys.readouterr())

    return run


def saved_step(folder, model='toy', bug=None, hooks=('NaNSkipHook',), length=8, **dataset):
    more = dict(model=dict(type='Buggy', bug=bug)) if bug else {}
    path = write_config(folder, model if not bug else 'toy', 2, dict(length=length, **dataset))
    options = dict(more, custom_hooks=[dict(type=f'mmoom.{name}') for name in hooks])
    if bug == 'error':
        with pytest.raises(IndexError):
            train_with(path, options)
    else:
        train_with(path, options)
    return min(folder.glob('work/*/mmoom/replay/*.step'))


@pytest.mark.parametrize(
    'model', ['toy', pytest.param('retinanet', marks=pytest.mark.quick), 'yolov7', 'oriented_rcnn']
)
def test_a_nan_pixel_is_narrowed_to_its_sample_without_the_dataset(tmp_path, replay, model):
    said = replay(saved_step(tmp_path, model, size=64, faults={5: 'nan'}))
    assert 'Iteration 3 had non-finite values' in said and 'The fault came back' in said
    assert f'The sample: data/{file_name(5)}.' in said and 'was non-finite already' in said


@pytest.mark.parametrize(
    ('bug', 'operator'), [('log', f'log, at {__file__}:'), ('sqrt', 'div.Tensor, in backward')]
)
def test_the_first_bad_operator_is_named_and_a_mask_is_not(tmp_path, replay, bug, operator):
    said = replay(saved_step(tmp_path, bug=bug))
    assert f'The sample: data/{file_name(5)}.' in said
    assert f'The first bad operator: {operator}' in said and 'Its inputs were finite' in said


def test_a_fix_in_the_config_is_tried_on_the_saved_step(tmp_path, replay):
    said = replay(saved_step(tmp_path, bug='log'), '--cfg-options', 'model.bug=sqrt')
    assert 'the loss was finite, but the gradients' in said


def test_a_fix_in_another_config_file_is_tried_too(tmp_path, replay):
    file, fixed = saved_step(tmp_path, bug='log'), tmp_path / 'fixed.py'
    fixed.write_text(file.with_name('config.py').read_text().replace("'log'", "'sqrt'"))
    assert 'the loss was finite, but the gradients' in replay(file, '--config', fixed)


@pytest.mark.parametrize('options', [[], ['--cfg-options', 'model.dropout=0.2']])
def test_only_a_config_that_the_user_names_is_run(tmp_path, replay, capsys, options):
    file, ran = saved_step(tmp_path, faults={5: 'nan'}), tmp_path / 'ran'
    mine = shutil.copy(file.with_name('config.py'), tmp_path / 'mine.py')
    with file.with_name('config.py').open('a') as theirs:
        theirs.write(f'\nran = open({str(ran)!r}, "w").close()\n')
    assert 'The fault came back' in replay(file, '--config', mine, *options)
    assert main(['replay', str(file), *options]) == 2 and '--config' in capsys.readouterr().err
    assert not ran.exists()


def test_the_logs_command_names_the_config_and_works(tmp_path, capsys):
    path = write_config(tmp_path, 'toy', 2, dict(length=8, faults={5: 'nan'}))
    train_with(path, dict(custom_hooks=[dict(type='mmoom.NaNSkipHook')], log_level='INFO'))
    log = next(tmp_path.glob('work/*/*.log')).read_text()
    words = shlex.split(log.split('again: mmoom ')[1].splitlines()[0])
    assert '--config' in words and main(words) == 0
    assert 'The fault came back' in capsys.readouterr().out


def test_a_fault_that_a_random_number_caused_comes_back(tmp_path, replay):
    saved_step(tmp_path, bug='chance', length=30)
    for file in tmp_path.glob('work/*/mmoom/replay/*.step'):
        assert 'The fault came back' in replay(file)


def test_a_spike_is_narrowed_to_the_bright_image(tmp_path, replay):
    file = saved_step(tmp_path, hooks=['DivergenceHook'], length=28, faults={25: 'bright'})
    said = replay(file)
    assert 'had a spike' in said and f'The sample: data/{file_name(25)}.' in said
    assert 'Its result reaches 5.62e+04' in said


def test_an_error_is_narrowed_to_its_sample_and_line(tmp_path, replay, monkeypatch):
    opened = []
    monkeypatch.setattr('pdb.post_mortem', opened.append)
    said = replay(saved_step(tmp_path, bug='error'), '--debug')
    assert 'IndexError: no such class' in said and f'The sample: data/{file_name(5)}.' in said
    assert f'raised in the model (Buggy), at {__file__}:' in said and len(opened) == 1


def test_the_debugger_opens_at_the_bad_operator(tmp_path, replay, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, 'breakpointhook', lambda: seen.append(dict(sys._getframe(1).f_locals)))
    replay(saved_step(tmp_path, bug='log'), '--debug')
    assert [(str(one['operator']), one['result'].tolist()) for one in seen] == [
        ('aten.log.default', [-torch.inf])
    ]


def test_a_fault_that_a_hook_made_does_not_come_back(tmp_path, replay, train):
    hooks = [dict(type='NaNSkipHook'), faults.Inject('head', [1], faults.to_nan)]
    train('toy', hooks, work_dir=tmp_path / 'run')
    [file] = tmp_path.glob('run/*/mmoom/replay/*.step')
    assert 'Give the config with --config' in replay(file, status=2)
    said = replay(file, '--config', write_config(tmp_path))
    assert 'did not come back' in said and "the run's hooks" in said


def test_a_file_can_be_moved_and_another_model_is_refused(tmp_path, replay):
    file = shutil.copy(saved_step(tmp_path, faults={5: 'nan'}), tmp_path / "it's here")
    config = '--config', next(tmp_path.glob('work/*/mmoom/replay/config.py'))
    assert 'The fault came back' in replay(file, *config)
    said = replay(file, *config, '--cfg-options', 'model.depth=5', status=2)
    assert "not the saved one: backbone.4.0.weight doesn't match" in said


def test_another_kind_of_file_is_refused(tmp_path, replay):
    torch.save({}, tmp_path / 'epoch_1.pth')
    assert 'is not a saved step' in replay(tmp_path / 'epoch_1.pth', status=2)
    assert 'No such file' in replay(tmp_path / 'missing.step', status=2)
