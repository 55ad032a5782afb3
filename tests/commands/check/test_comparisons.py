"""`mmoom check` compares train, val, test, the evaluators and the head."""

import shutil
from pathlib import Path

import pytest

from tests.support.annotated import ANNOTATIONS, LOAD, changing, coco, masks, needs
from tests.support.image_files import CLASSES, cut, picture, save, write_set

SCORED = dict(type='PackDetInputs', meta_keys=('img_id', 'img_path', 'ori_shape'))


def held_out(name, edit=None, boxes=None, **settings):
    own = dict(test_mode=True, pipeline=[LOAD, ANNOTATIONS, SCORED])
    return coco(Path(name), boxes, edit=edit, **{**own, **settings})


def metric(name='val', **settings):
    return dict(type='CocoMetric', ann_file=f'{name}/coco.json', **settings)


def reverse_categories(content):
    content['categories'].reverse()


def without_blue(content):
    content['annotations'] = [one for one in content['annotations'] if one['category_id'] != 2]


@pytest.fixture
def compare(check):
    def run(val, evaluator, train=None, **settings):
        parts = dict(val_dataloader=dict(dataset=val), val_evaluator=evaluator)
        return check(train or coco(Path('train')), **parts, **settings, **needs('mmdet'))

    return run


def test_sound_splits_pass_and_no_metric_writes_beside_them(compare, tmp_path):
    val = held_out('val', without_blue)
    test = held_out('test', lambda content: content.pop('annotations'))
    scored = metric(metric=['bbox', 'segm'], classwise=True, outfile_prefix='val/results')
    parts = [coco(Path('a')), dict(type='RepeatDataset', times=2, dataset=coco(Path('b')))]
    before = set(tmp_path.glob('*/*'))
    answer = compare(
        val,
        [scored, dict(type='VOCMetric'), dict(type='DumpResults', out_file_path='val/all.pkl')],
        dict(type='ConcatDataset', datasets=parts),
        test_dataloader=dict(dataset=test),
        test_evaluator=metric('test', format_only=True, outfile_prefix='test/results'),
    )
    assert answer.kinds == {'unused-class'} and set(tmp_path.glob('*/*')) == before
    assert [split['name'] for split in answer.json['splits']] == ['train', 'val', 'test']
    assert 'Average Precision' not in answer.err and 'mAP' not in answer.err


@pytest.mark.parametrize('evaluator', [None, metric()])
def test_val_with_its_categories_in_another_order_is_a_fault(compare, evaluator):
    answer = compare(held_out('val', reverse_categories), evaluator)
    assert answer.kinds == {'label-order'}
    assert "'blue' is label 0 here, and 2 in train/coco.json" in answer.details('label-order')[0]


def test_the_order_is_that_which_the_metric_uses(compare):
    assert compare(held_out('val', reverse_categories), metric(sort_categories=True)).faults == {}
    held_out('copy', reverse_categories)
    assert compare(held_out('val'), metric('copy')).faults == {'label-order': ['coco.json']}


def test_a_class_that_is_learnt_needs_a_category(compare):
    def without_its_category(content):
        without_blue(content), content['categories'].pop()

    answer = compare(held_out('val', without_its_category), metric())
    assert list(answer.faults) == ['missing-category']
    assert "lacks 'blue'" in answer.details('missing-category')[0]


def test_a_spare_class_is_a_fault_only_if_it_can_reach_a_metric_that_raises(compare):
    val = held_out('val')
    assert compare(val, metric(), classes=4).faults == {'too-many-classes': ['model']}
    answer = compare(val, dict(type='VOCMetric'), classes=4)
    assert (answer.faults, answer.kinds) == ({}, {'spare-classes'})
    heads = dict(bbox_head=dict(num_classes=2), mask_head=dict(num_classes=80))
    assert compare(val, metric(), model=heads).faults == {}


def test_resized_boxes_are_a_fault_only_for_a_metric_that_reads_them(compare):
    resize = dict(type='Resize', scale=(128, 96))
    val = held_out('val', pipeline=[LOAD, ANNOTATIONS, resize, SCORED])
    assert compare(val, metric()).kinds == set()
    assert list(compare(val, dict(type='VOCMetric')).faults) == ['ruined-score']
    val = held_out('val', pipeline=[LOAD, resize, ANNOTATIONS, SCORED])
    assert compare(val, dict(type='VOCMetric')).kinds == set()


@pytest.mark.parametrize(('values', 'faults'), [((0, 1, 2), ['label-order']), ((0, 1, 2, 3), [])])
def test_reduce_zero_label_in_val_only_needs_masks_that_count_from_1(check, values, faults):
    scope, val = needs('mmseg'), masks(Path('val'), values, reduce_zero_label=True)
    answer = check(masks(Path('train')), val_dataloader=dict(dataset=val), **scope)
    assert list(answer.faults) == faults


@pytest.mark.parametrize(
    ('edit', 'words'),
    [
        (changing('annotations', bbox=[18, 9, 9, 9]), 'score 0.000'),
        (changing('images', 5, id=77), 'lacks 1 of the 6 images'),
    ],
)
def test_an_evaluator_with_the_file_of_another_split(compare, edit, words):
    held_out('other', edit)
    answer = compare(held_out('val'), metric('other'))
    assert answer.kinds == {'other-split'} and words in answer.details('other-split')[0]


def test_images_that_only_the_evaluator_has_are_a_note_if_the_config_asks_for_it(compare):
    def fewer(content):
        del content['images'][3:], content['annotations'][3:]

    held_out('whole')
    assert compare(held_out('val', fewer), metric('whole')).kinds == {'other-split'}
    answer = compare(held_out('val', indices=3), metric())
    assert (answer.faults, answer.kinds) == ({}, {'lower-score'})


def test_a_copy_of_the_datasets_file_is_sound_though_pycocotools_misses_the_id_0(compare):
    held_out('copy')
    assert compare(held_out('val'), metric('copy')).kinds == set()


@pytest.mark.parametrize(
    ('edit', 'evaluator', 'words'),
    [
        (None, metric('absent'), 'a file that is missing'),
        (None, dict(type='LVISMetric', ann_file='absent.json'), 'a file that is missing'),
        (None, dict(type='Unheard'), 'registered'),
        (None, metric(metric='box'), "can't be built"),
        (
            changing('annotations', 1, iscrowd=None),
            metric(),
            "1 of its 6 annotations lack 'iscrowd'",
        ),
        (changing('annotations', 1, segmentation=[]), metric(metric='segm'), 'perfect predictions'),
    ],
)
def test_an_evaluator_that_would_raise(compare, monkeypatch, edit, evaluator, words):
    monkeypatch.setattr('mmoom.commands.check.scored_file._SPREAD', 1)  # as in a large set
    answer = compare(held_out('val', edit), evaluator)
    assert answer.kinds == {'evaluator'} and words in answer.details('evaluator')[0]


def test_a_failure_of_one_comparison_hides_nothing_else(compare, monkeypatch):
    monkeypatch.setattr('mmoom.commands.check.predictions.boxes', None)
    val = held_out('val', reverse_categories)
    cut(Path('val/1.png'))
    answer = compare(val, metric())
    assert list(answer.faults) == ['label-order', 'damaged-file'] and 'unchecked' in answer.notes


def test_test_is_read_once_if_it_is_val_and_its_own_evaluator_is_tried(compare):
    val = held_out('val')
    answer = compare(val, metric(), test_dataloader=dict(dataset=val), test_evaluator=metric('no'))
    assert len(answer.json['splits']) == 2
    assert answer.details('evaluator')[0].startswith("test_evaluator's CocoMetric")


def test_a_test_set_that_is_absent_is_a_note_and_a_damaged_one_a_fault(check):
    train, test = write_set(Path('train'), 2), write_set(Path('test'), 3)
    answer = check(train, test_dataloader=dict(dataset=dict(test, ann_file='absent.json')))
    assert (answer.faults, answer.notes['unchecked']) == ({}, ['test_dataloader'])
    cut(Path('test/2.png'))
    assert check(train, test_dataloader=dict(dataset=test)).faults == {'damaged-file': ['2.png']}
    Path('test/0.png').unlink(), Path('test/1.png').unlink()
    assert 'missing-file' in check(train, test_dataloader=dict(dataset=test)).faults
    Path('test/2.png').unlink()
    answer = check(train, test_dataloader=dict(dataset=test))
    assert (answer.faults, answer.notes['unchecked']) == ({}, ['test_dataloader'])


def test_a_val_image_that_is_in_train_under_another_name_is_a_note(check):
    train, val = write_set(Path('train'), 3), write_set(Path('val'), 3)
    for index in range(3):
        save(Path(f'val/{index}.png'), picture(10 + index))
    shutil.copy('train/0.png', 'val/2.png')
    answer = check(train, val_dataloader=dict(dataset=val))
    assert (answer.faults, answer.notes['overlap']) == ({}, ['2.png'])
    assert answer.details('overlap') == ['the same as train/0.png']


def test_class_folders_and_top_5_accuracy(check):
    def folders(root, names):
        for name in names:
            save(Path(root, name, '0.png'), picture(list(f'{root}{name}'.encode())))
        return dict(type='CustomDataset', data_root=root, pipeline=[LOAD, dict(type='PackInputs')])

    def kinds(val, topk):
        parts = dict(
            val_dataloader=dict(dataset=val), val_evaluator=dict(type='Accuracy', topk=topk)
        )
        return check(folders('train', CLASSES), **parts, **needs('mmpretrain')).kinds

    assert kinds(folders('first', ['blue', 'green']), 1) == set()
    assert kinds(folders('last', ['green', 'red']), (1, 5)) == {'label-order', 'evaluator'}


def test_a_val_pipeline_that_resizes_the_masks_would_end_the_validation(check, tmp_path):
    def faults(*steps):
        val = dict(dataset, pipeline=[LOAD, *steps, dict(type='PackSegInputs')])
        evaluator = dict(type='IoUMetric', output_dir='masks/predicted')
        return check(
            dataset, val_dataloader=dict(dataset=val), val_evaluator=evaluator, **scope
        ).faults

    scope, dataset, resize = needs('mmseg'), masks(tmp_path), dict(type='Resize', scale=(16, 16))
    assert faults(resize, ANNOTATIONS) == {} and not Path('masks/predicted').exists()
    assert list(faults(ANNOTATIONS, resize)) == ['evaluator']
