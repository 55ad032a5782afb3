"""`mmoom check` on the toolboxes' own datasets, wrappers and pipelines."""

import numpy as np
import pytest

from tests.support.annotated import ANNOTATIONS, LOAD, PACK, coco, masks, needs, voc
from tests.support.image_files import CLASSES, cut, picture, save


def test_what_the_toolbox_drops_is_a_note(check, tmp_path):
    answer = check(coco(tmp_path, {0: [9, 3, -4, 10]}, names=CLASSES[:2]), **needs('mmdet'))
    assert answer.faults == {}
    assert answer.notes['dropped-box'] == ['0.png']
    assert answer.details('dropped-box') == ['1 dropped: a flipped box']
    assert answer.notes['dropped-class'] == answer.notes['dropped-sample'] == ['2.png', '5.png']


@pytest.mark.parametrize('write', [coco, voc])
@pytest.mark.parametrize('names', [('Red', 'green', 'blue'), ('cat', 'dog'), 'red'])
def test_class_names_that_match_nothing_are_a_fault(check, tmp_path, write, names):
    answer = check(write(tmp_path, names=names), **needs('mmdet'))
    assert 'class-names' in answer.faults and "'red'" in answer.details('class-names')[0]


def test_voc_with_a_point_for_a_box_and_unreadable_annotations(check, tmp_path):
    dataset = voc(tmp_path, {0: [5, 5, 5, 5]})
    cut(tmp_path / 'Annotations/1.xml'), (tmp_path / 'Annotations/2.xml').unlink()
    assert check(dataset, **needs('mmdet')).faults == {
        'empty-box': ['0.jpg'],
        'damaged-annotation': ['1.xml'],
        'missing-file': ['2.xml'],
    }


def in_mmdets_mosaic(folder):
    inner = coco(folder, pipeline=[LOAD, ANNOTATIONS])
    balanced = dict(type='ClassBalancedDataset', dataset=inner, oversample_thr=0.9)
    steps = [dict(type='Mosaic', img_scale=(32, 32)), dict(type='MixUp', img_scale=(32, 32)), PACK]
    return dict(type='MultiImageMixDataset', dataset=balanced, pipeline=steps)


def in_mmyolos_mosaic(folder):
    mosaic = dict(type='Mosaic', img_scale=(32, 32), pre_transform=[LOAD, ANNOTATIONS])
    return coco(folder, type='YOLOv5CocoDataset', pipeline=[LOAD, ANNOTATIONS, mosaic, PACK])


@pytest.mark.parametrize(
    ('toolbox', 'write'), [('mmdet', in_mmdets_mosaic), ('mmyolo', in_mmyolos_mosaic)]
)
def test_a_mosaic_raises_no_alarm_and_does_not_spread_the_blame(check, tmp_path, toolbox, write):
    scope, dataset = needs(toolbox), write(tmp_path)
    assert check(dataset, **scope).faults == {}
    cut(tmp_path / '1.png')
    assert check(dataset, classes=2, **scope).faults == {
        'damaged-file': ['1.png'],
        'label': ['2.png', '5.png'],
    }


def dota(folder, lines, names=CLASSES):
    (folder / 'labels').mkdir()
    for index, line in enumerate(lines):
        save(folder / f'images/{index}.png', picture(index))
        (folder / f'labels/{index}.txt').write_text(f'{line} 0\n')
    to_rotated = dict(type='ConvertBoxType', box_type_mapping=dict(gt_bboxes='rbox'))
    return dict(
        type='DOTADataset',
        data_root=str(folder),
        ann_file='labels/',
        data_prefix=dict(img_path='images/'),
        metainfo=dict(classes=names),
        pipeline=[LOAD, dict(type='mmdet.LoadAnnotations', box_type='qbox'), to_rotated, PACK],
    )


def test_rotated_boxes(check, tmp_path):
    lines = [
        '-4 8 4 0 12 8 4 16 red',  # a corner may stick out
        '1 1 5 5 9 9 3 3 red',
        '50 8 54 0 62 8 54 16 green',
        '0 8 4 0 12 8 4 16 blue',
    ]
    assert check(dota(tmp_path, lines), classes=2, **needs('mmrotate')).faults == {
        'empty-box': ['1.png'],
        'outside-box': ['2.png'],
        'label': ['3.png'],
    }


def test_a_class_name_that_a_dataset_refuses_is_named(check, tmp_path):
    answer = check(dota(tmp_path, ['0 8 4 0 12 8 4 16 Red']), **needs('mmrotate'))
    assert answer.status == 2 and "'Red'" in answer.err and 'metainfo' in answer.err


def test_segmentation(check, tmp_path):
    scope, dataset = needs('mmseg'), masks(tmp_path)
    save(tmp_path / 'masks/0.png', np.full((24, 32), 3, np.uint8))
    save(tmp_path / 'masks/1.png', picture() % 3)
    save(tmp_path / 'masks/2.png', np.ones((12, 16), np.uint8))
    cut(tmp_path / 'masks/3.png'), (tmp_path / 'masks/4.png').unlink()
    assert check(dataset, **scope).faults == {
        'mask-value': ['0.png', '1.png'],
        'wrong-size': ['2.png'],
        'damaged-file': ['3.png'],
        'missing-file': ['4.png'],
    }


@pytest.mark.parametrize(
    ('values', 'settings', 'kinds'),
    [
        ((0, 1, 2, 3), dict(reduce_zero_label=True), []),
        ((0, 255), {}, ['no-targets']),
        ((0, 1), dict(img_suffix='.jpeg'), ['no-samples']),
    ],
)
def test_masks_are_judged_as_the_dataset_reads_them(check, tmp_path, values, settings, kinds):
    assert list(check(masks(tmp_path, values, **settings), **needs('mmseg')).faults) == kinds


def test_classification(check, tmp_path):
    scope = needs('mmpretrain')
    for index in range(6):
        save(tmp_path / f'set/{CLASSES[index % 3]}/{index}.png', picture(index))
    pipeline = [LOAD, dict(type='RandomResizedCrop', scale=16), dict(type='PackInputs')]
    dataset = dict(type='CustomDataset', data_root='set', classes=CLASSES, pipeline=pipeline)
    answer = check(dataset, **scope)
    assert answer.faults == {} and "'blue', 'green', 'red'" in answer.details('class-order')[0]
    cut(tmp_path / 'set/green/1.png')
    assert check(dataset, classes=2, **scope).faults == {
        'damaged-file': ['1.png'],
        'label': ['0.png', '3.png'],
    }


def test_rotated_boxes_that_val_resizes(check, tmp_path):
    def faults(place):
        steps = [*dataset['pipeline'][:-1], dict(PACK, meta_keys=('img_id', 'img_path'))]
        steps.insert(place, dict(type='mmdet.Resize', scale=(128, 96)))
        val = dict(dataset=dict(dataset, pipeline=steps, test_mode=True))
        answer = check(dataset, val_dataloader=val, val_evaluator=dict(type='DOTAMetric'), **scope)
        assert 'unchecked' not in answer.notes
        return list(answer.faults)

    scope = needs('mmrotate')
    dataset = dota(tmp_path, ['2 8 6 1 14 8 5 16 red', '4 4 20 8 19 12 3 8 green'])
    assert (faults(1), faults(3)) == ([], ['ruined-score'])
