import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData

from mmoom.replay.step_file import TooLarge, read_contents, read_header, write_step


def round_trip(folder, contents):
    write_step(folder / 'a.step', {}, contents, 2**20)
    return read_contents(folder / 'a.step')


@pytest.mark.parametrize(
    'tensor',
    [
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.zeros(0, 4),
        torch.tensor([[True, False]]).t(),
        torch.tensor([float('nan'), float('inf')]).expand(3, 2),
        torch.tensor([1 + 2j]).conj(),
    ],
)
def test_any_ordinary_tensor_comes_back(tmp_path, tensor):
    again = round_trip(tmp_path, dict(one=tensor))['one']
    torch.testing.assert_close(again, tensor, equal_nan=True, rtol=0, atol=0)


def test_data_samples_and_plain_values_come_back(tmp_path):
    sample = BaseDataElement(metainfo=dict(shape=(2, 3), path=Path('é/a.png'), id=np.int64(7)))
    sample.gt_instances = InstanceData(labels=torch.arange(3), masks=np.eye(3, dtype=bool))
    again = round_trip(tmp_path, {1: [sample], 'other': (None, float('inf'), {2}, len)})
    assert again[1][0].metainfo == dict(shape=(2, 3), path='é/a.png', id=7)
    assert again[1][0].gt_instances[1:].masks.tolist() == np.eye(3, dtype=bool)[1:].tolist()
    assert again['other'] == (None, float('inf'), {2}, 'builtin_function_or_method')


def test_a_file_over_the_limit_leaves_nothing_behind(tmp_path):
    with pytest.raises(TooLarge):
        write_step(tmp_path / 'a.step', {}, dict(one=torch.zeros(1000)), 4000)
    assert not list(tmp_path.iterdir())


def with_document(path, **document):
    with zipfile.ZipFile(path, 'w') as archive:
        archive.writestr('step.json', json.dumps({'version': 1, **document}))
        archive.writestr('0.bin', pickle.dumps(print))
    return path


@pytest.mark.parametrize(
    'contents',
    [
        dict(kind='object', module='this', name='s', fields=None),
        dict(kind='object', module='subprocess', name='Popen', fields=None),
        dict(kind='object', module='torch.nn', name='Linear', fields=None),
        dict(kind='array', dtype='|O', shape=[1], data='0.bin'),
        dict(kind='tensor', dtype='torch.load', shape=[1], data='0.bin'),
    ],
)
def test_reading_imports_nothing_and_builds_nothing_but_data(tmp_path, contents):
    with pytest.raises(ValueError, match=r'a\.step'):
        read_contents(with_document(tmp_path / 'a.step', contents=contents))
    assert 'this' not in sys.modules


def test_a_newer_or_damaged_file_gets_a_clear_error(tmp_path):
    path = with_document(tmp_path / 'a.step', version=2)
    with pytest.raises(ValueError, match='Upgrade mmoom'):
        read_header(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match='not a saved step, or is damaged'):
        read_header(path)
