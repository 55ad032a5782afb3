"""`mmoom check --exclude-list`."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from mmengine import Config

from tests.support.annotated import changing, coco, masks, needs, voc
from tests.support.image_files import cut, picture, save, write_set

FLAGS = ['--exclude-list', 'bad.txt']
FLAT = dict(instances=[dict(bbox=[5.0, 5.0, 5.0, 9.0], bbox_label=0)])


def listed():
    return Path('bad.txt').read_text('utf-8').splitlines()


def test_faulty_files_are_added_once_and_a_persons_lines_stay(check):
    dataset = write_set(Path('set'), changes={1: FLAT, 2: dict(img_path='猫.png')})
    Path('bad.txt').write_text('# blurred\nset/7.png')
    for added in (2, 0):
        answer = check(dataset, [*FLAGS, '--json'])
        assert (answer.status, answer.json['exclude_list']['added']) == (1, added)
        assert listed() == ['# blurred', 'set/7.png', 'set/1.png', 'set/猫.png']


@pytest.mark.parametrize('name', ['bad.txt', '007', 'it\'s "a"\\new é\t{{ fileDirname }}.txt'])
def test_the_last_line_can_be_pasted_into_a_config(check, name):
    line = check(write_set(Path('set'), 2), ['--exclude-list', name]).out.splitlines()[-1]
    Path('pasted.py').write_text(f'hook = {line}\n', 'utf-8')
    assert Config.fromfile('pasted.py').hook == dict(type='mmoom.NaNSkipHook', exclude=name)
    assert Path(name).read_text() == ''


def test_the_list_has_more_files_than_the_findings_keep(check, monkeypatch):
    monkeypatch.setattr('mmoom.commands.check.findings.MOST_FILES', 1)
    dataset = write_set(Path('set'), 9, {0: FLAT, 1: FLAT}, load=dict(flag=cv2.IMREAD_UNCHANGED))
    for index in (2, 3):
        save(Path(f'set/{index}.png'), picture().astype(np.uint16) * 256)
    check(dataset, FLAGS)
    assert sorted(listed()) == [f'set/{index}.png' for index in range(4)]


def test_a_fault_that_every_sample_has_blames_no_file(check):
    dataset = dict(write_set(Path('set'), 3), data_prefix=dict(img_path='elsewhere'))
    assert 'does not cure 3 faults' in check(dataset, FLAGS).out and listed() == []


def test_a_bad_mask_is_listed_by_its_image(check):
    scope, dataset = needs('mmseg'), masks(Path('set'))
    save(Path('set/masks/0.png'), picture() % 3), cut(Path('set/masks/1.png'))
    check(dataset, FLAGS, **scope)
    assert sorted(listed()) == ['set/images/0.jpg', 'set/images/1.jpg']


def test_an_unreadable_annotation_is_listed_by_its_image_but_must_be_repaired(check, tmp_path):
    dataset = voc(tmp_path)
    cut(Path('Annotations/1.xml'))
    assert 'does not cure 1 fault:' in check(dataset, FLAGS, **needs('mmdet')).out
    assert listed() == [f'{tmp_path}/JPEGImages/1.jpg']
    before = Path('ids.txt').read_bytes()
    assert check(dataset, ['--exclude-list', 'ids.txt'], **needs('mmdet')).status == 2
    assert Path('ids.txt').read_bytes() == before


@pytest.mark.parametrize('name', ['set', 'config.py', 'set/set.json'])
def test_what_is_not_a_list_is_refused_at_once(check, name):
    answer = check(write_set(Path('set'), 1), ['--exclude-list', name])
    assert (answer.status, answer.out) == (2, '') and 'must be a text file' in answer.err


def test_a_list_that_cannot_be_written_does_not_lose_the_findings(check):
    answer = check(write_set(Path('set'), 2, {1: FLAT}), ['--exclude-list', 'config.py/bad.txt'])
    assert answer.status == 2 and 'FAULT' in answer.out and 'NaNSkipHook' not in answer.out


def test_a_class_that_only_the_head_lacks_blames_no_file(check):
    unnamed = dict(instances=[dict(bbox=[2.0, 3.0, 12.0, 13.0], bbox_label=3)])
    answer = check(write_set(Path('set'), 6, {0: unnamed}), FLAGS, classes=2)
    assert 'does not cure 2 faults' in answer.out and listed() == ['set/0.png']


@pytest.mark.parametrize(
    'wrong',
    [dict(data_prefix=dict(img_path='elsewhere')), dict(pipeline=[dict(type='PackPicture')])],
)
def test_a_fault_that_every_sample_of_one_source_has_blames_no_file(check, wrong):
    parts = [write_set(Path('a'), 3), {**write_set(Path('b'), 3), **wrong}]
    Path('a/1.png').unlink()
    answer = check(dict(type='ConcatDataset', datasets=parts), FLAGS)
    assert 'does not cure 3 faults' in answer.out and listed() == ['a/1.png']


def test_a_fault_of_val_is_not_listed(check):
    val = dict(dataset=write_set(Path('val'), 3, {1: FLAT}))
    answer = check(write_set(Path('train'), 3), FLAGS, val_dataloader=val)
    assert 'no file of val' in answer.out and listed() == []


@pytest.mark.parametrize(
    'hooks',
    [
        dict(custom_hooks=[dict(type='mmoom.NaNSkipHook', exclude='bad.txt')]),
        dict(default_hooks=dict(guard=dict(type='mmoom.GuardHook', exclude=['bad.txt']))),
    ],
)
def test_the_files_that_the_config_leaves_out_are_one_note(check, hooks):
    dataset = write_set(Path('set'), 4, {1: FLAT})
    cut(Path('set/2.png'))
    assert check(dataset, FLAGS, **hooks).status == 1
    answer = check(dataset, **hooks)
    assert (answer.faults, answer.notes['excluded']) == ({}, ['1.png', '2.png'])
    cut(Path('set/3.png'))
    assert check(dataset, **hooks).faults == {'damaged-file': ['3.png']}


def test_a_listed_image_that_the_toolbox_filters_out_is_no_fault(check):
    scope = needs('mmdet')
    dataset = coco(Path('set'), edit=changing('images', 1, width=0), filter_cfg=dict(min_size=8))
    assert check(dataset, FLAGS, **scope).status == 1
    hooks = [dict(type='mmoom.NaNSkipHook', exclude='bad.txt')]
    assert check(dataset, custom_hooks=hooks, **scope).faults == {}
