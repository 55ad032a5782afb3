"""`mmoom check` on a dataset that needs no toolbox."""

import json
import math
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from mmoom.commands.check.findings import MOST_FILES, Entry, Findings
from mmoom.commands.check.kinds import KINDS
from tests.support import data  # noqa: F401 (registers Rectangles)
from tests.support.image_files import cut, picture, save, write_set
from tools.stacks import ROOT


def holding(box=(2.0, 3.0, 12.0, 13.0), label=0, count=1):
    return dict(instances=[dict(bbox=list(box), bbox_label=label)] * count)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_sound_data_exits_0_with_its_largest_and_most_crowded_samples(check, tmp_path):
    dataset = write_set(tmp_path, changes={2: dict(height=48), 5: holding(count=9)})
    save(tmp_path / '2.png', picture(size=(48, 32)))
    answer = check(dataset)
    assert (answer.status, answer.json['status'], answer.faults) == (0, 'sound', {})
    assert (answer.notes['largest'][0], answer.notes['most-crowded'][0]) == ('2.png', '5.png')
    assert 'train: files' in answer.err


def test_each_fault_is_found_once_and_the_data_is_unchanged(check, tmp_path):
    changes = {
        0: holding([5.0, 5.0, 5.0, 9.0]),
        1: holding([9.0, 5.0, 5.0, 9.0]),
        2: holding([5.0, 5.0, math.nan, 9.0]),
        3: holding([40.0, 5.0, 50.0, 9.0]),
        4: holding(label=3),
        5: dict(height=32, width=24),
        9: holding(['left', 1, 2, 3]),
    }
    folder = tmp_path / 'set'
    dataset = write_set(folder, 12, changes)
    cut(folder / '6.png'), cut(folder / '7.png', 0), (folder / '8.png').unlink()
    before = contents(folder)
    assert check(dataset).faults == {
        'empty-box': ['0.png'],
        'flipped-box': ['1.png'],
        'non-finite-box': ['2.png'],
        'outside-box': ['3.png'],
        'label': ['4.png'],
        'wrong-size': ['5.png'],
        'damaged-file': ['6.png', '7.png'],
        'missing-file': ['8.png'],
        'damaged-annotation': ['9.png'],
    }
    assert contents(folder) == before


def test_a_jpeg_that_is_cut_off_is_found_though_it_may_decode(check, tmp_path):
    dataset = write_set(tmp_path, changes={1: dict(img_path='1.jpg')})
    cut(save(tmp_path / '1.jpg', picture()), 0.8)
    assert check(dataset).faults == {'damaged-file': ['1.jpg']}


def test_grey_and_cmyk_jpegs_and_a_small_overhang_are_notes(check, tmp_path):
    changes = {index: dict(img_path=f'{index}.jpg') for index in range(4)}
    dataset = write_set(tmp_path, changes={**changes, 4: holding([2.0, 3.0, 33.5, 13.0])})
    for index, mode in enumerate(['L', 'CMYK', 'RGB', 'RGB']):
        Image.fromarray(picture()).convert(mode).save(f'{index}.jpg', progressive=index % 2)
    answer = check(dataset)
    assert (answer.faults, answer.notes['overhang']) == ({}, ['4.png'])
    assert answer.details('converted') == [
        'it is grey, and most are RGB',
        'it is CMYK, and most are RGB',
    ]


@pytest.mark.parametrize(
    ('flag', 'faults', 'converted'),
    [
        (cv2.IMREAD_UNCHANGED, {'pixel-range': ['1.png'], 'channels': ['2.png']}, []),
        (cv2.IMREAD_COLOR, {}, ['1.png', '2.png']),
    ],
)
def test_odd_pixels_are_faults_only_if_they_reach_the_model(
    check, tmp_path, flag, faults, converted
):
    dataset = write_set(tmp_path, load=dict(flag=flag))
    save(tmp_path / '1.png', picture().astype(np.uint16) * 256)
    save(tmp_path / '2.png', picture()[..., 0])
    save(tmp_path / '3.png', picture() * 0)
    answer = check(dataset)
    assert (answer.faults, answer.notes.get('converted', [])) == (faults, converted)


@pytest.mark.parametrize('row', [0, 1, -1])
def test_one_bright_pixel_in_any_row_sets_an_images_range(check, tmp_path, row):
    dataset = write_set(tmp_path, load=dict(flag=cv2.IMREAD_UNCHANGED))
    image = picture().astype(np.uint16)
    image[row, 5] = 40_000
    save(tmp_path / '1.png', image)
    assert check(dataset).details('pixel-range') == [
        'its uint16 values reach 40000, and those of most images stay under 256'
    ]


def test_a_transform_that_fails_on_a_sample_is_a_fault(check, tmp_path):
    answer = check(write_set(tmp_path, bug=3))
    assert answer.faults == {'pipeline': ['3.png']} and 'a bug' in answer.details('pipeline')[0]


def test_a_set_with_no_target_is_a_fault(check, tmp_path):
    dataset = write_set(tmp_path, 2, dict.fromkeys([0, 1], holding(count=0)))
    assert check(dataset).faults == {'no-targets': ['set.json']}


def test_a_wrapper_that_repeats_a_file_does_not_repeat_its_fault(check, tmp_path):
    parts = [write_set(tmp_path / 'a'), write_set(tmp_path / 'b', changes={4: holding(label=-1)})]
    joined = dict(type='ConcatDataset', datasets=parts)
    answer = check(dict(type='RepeatDataset', times=3, dataset=joined))
    assert answer.faults == {'label': ['4.png']}
    assert answer.json['splits'] == [dict(name='train', samples=16, through_pipeline=48)]


def test_a_dataset_without_records_is_judged_by_its_samples(check):
    dataset = dict(type='Rectangles', length=8, size=16, faults={1: 'nan', 2: 'flat_box'})
    assert check(dataset).faults == {
        'pixel-range': ['image_0001.png'],
        'empty-box': ['image_0002.png'],
    }


def test_the_text_has_both_splits_the_files_and_the_fix(check, tmp_path):
    answer = check(
        write_set(tmp_path / 'train', 5),
        ['--cfg-options', 'model.head.num_classes=2', 'train_dataloader.batch_size=2'],
        val_dataloader=dict(dataset=write_set(tmp_path / 'val', 3)),
    )
    assert answer.status == 1
    assert (
        f'(1 in val)\n  {tmp_path}/val/2.png: the label 2 (the classes are 0 to 1). '
        'metainfo names 3, so num_classes is too low\n  Fix: Labels' in answer.out
    )
    assert '5 samples at a batch size of 2' in answer.out
    assert '2 faults in 5 samples of train and 3 samples of val.' in answer.out


def test_faults_come_before_notes_and_a_ranking_needs_a_sample_that_stands_out(check, tmp_path):
    out = check(write_set(tmp_path, changes={1: holding(label=3), 5: holding(count=9)}), []).out
    assert out.startswith('FAULT: Labels') and 'largest' not in out
    assert f'most crowded samples (train)\n  {tmp_path}/5.png: 9 instances\n\n' in out


def test_the_page_has_pictures_and_a_file_name_stays_text(check, tmp_path):
    name = '<b>&\x1b[2J.png'
    dataset = write_set(tmp_path, changes={1: dict(holding(label=5), img_path=name)})
    save(tmp_path / name, picture())
    answer = check(dataset, ['--output', 'pages/bad.html'])
    page = (tmp_path / 'pages/bad.html').read_text()
    assert page.count('<img src="data:image/jpeg') == 1
    assert '&lt;b&gt;&amp;' in page and '<b>&' not in page and '\x1b' not in answer.out


def test_a_page_that_cannot_be_written_does_not_lose_the_findings(check, tmp_path):
    answer = check(write_set(tmp_path), ['--json', '--output', 'set.json/page.html'])
    assert (answer.status, answer.json['page']) == (0, None) and "can't be written" in answer.err


@pytest.mark.parametrize(
    ('changes', 'flags', 'words'),
    [
        (dict(ann_file='absent.json'), [], 'absent.json'),
        (dict(ann_file='0.png'), [], "can't be built"),
        (dict(type='Unheard'), [], 'Unheard'),
        ({}, ['--cfg-options', 'train_dataloader=None'], 'neither a train_dataloader'),
        ({}, ['--cfg-options', 'train_dataloader.dataset=None'], 'has no dataset'),
        ({}, ['--output', 'set.json'], 'an .html file'),
    ],
)
def test_input_that_cannot_be_used_exits_2(check, tmp_path, changes, flags, words):
    answer = check({**write_set(tmp_path, 1), **changes}, flags)
    assert (answer.status, answer.out) == (2, '') and words in answer.err


def test_findings_are_counted_in_full_and_kept_up_to_a_limit():
    findings = Findings()
    for _ in range(3):
        chunk = Findings()
        for index in range(MOST_FILES):
            chunk.add('label', Entry(f'{index}.png', ''))
        findings.merge(chunk)
    group = findings.groups['label']
    assert (group.count, len(group.entries)) == (3 * MOST_FILES, MOST_FILES)


def test_the_json_still_has_all_that_version_1_had(check):
    def without_wording(finding):
        files = [entry['file'] for entry in finding['files']]
        fields = {key: type(finding[key]) for key in stored['findings'][0]}
        return finding['kind'], finding['split'], finding['fault'], finding['count'], files, fields

    stored = json.loads((ROOT / 'tests/formats/check_v1.json').read_text())
    now = check(write_set(Path('data'), 2, {1: holding(label=3)})).json
    assert [without_wording(one) for one in now.pop('findings')] == [
        without_wording(one) for one in stored['findings']
    ]
    assert all(now[key] == stored[key] for key in stored if key != 'findings')


def test_the_manual_lists_every_kind():
    manual = (ROOT / 'docs/check.md').read_text()
    assert [kind for kind in KINDS if f'`{kind}`' not in manual] == []
