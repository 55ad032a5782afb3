"""`mmoom check` on mmpose's datasets and metrics."""

import json
import math
from pathlib import Path

import pytest

from tests.support.annotated import changing, needs, poses


@pytest.fixture
def check_poses(check):
    def run(train=None, val=None, joints=3, ann_file=None):
        return check(
            poses(Path('train'), train),
            model=dict(head=dict(type='RegressionHead', num_joints=joints)),
            val_dataloader=dict(dataset=poses(Path('val'), val, test_mode=True)),
            val_evaluator=[dict(type='CocoMetric', ann_file=ann_file), dict(type='PCKAccuracy')],
            **needs('mmpose'),
        )

    return run


def test_sound_poses_pass_and_the_head_must_fit(check_poses):
    assert check_poses().kinds == set()
    assert check_poses(joints=17).kinds == {'keypoint-count'}


def test_bad_keypoints(check_poses):
    def edit(content):
        for place, points in enumerate(
            [
                [3, 4, 2, 10, 6, 2],
                [3, 4, 2, 10, 6, 2, 6, math.nan, 2],
                [0.1, 0.2, 2, 0.3, 0.2, 2, 0.2, 0.5, 2],
                [90, 4, 2, 99, 6, 2, 0, 0, 0],
                [3, 4, 10, 6],
                [3, 4, 2, 40, 6, 2, 0, 0, 0],
            ]
        ):
            changing('annotations', place, keypoints=points)(content)

    answer = check_poses(edit, val=changing('annotations', 1, num_keypoints=0))
    assert answer.faults == {
        'keypoints': ['0.png', '1.png', '2.png', '3.png'],
        'damaged-annotation': ['4.png'],
    }
    assert (answer.notes['outside-keypoint'], answer.notes['dropped-box']) == (['5.png'], ['1.png'])


def test_the_metric_reads_the_file_of_another_split(check_poses):
    moved = changing('annotations', keypoints=[30, 20, 2, 25, 22, 2, 28, 2, 2])
    assert check_poses(moved, ann_file='train/coco.json').kinds == {'other-split'}


def test_images_that_are_all_missing_are_named_so(check, tmp_path):
    answer = check(poses(tmp_path, data_prefix=dict(img='absent')), **needs('mmpose'))
    assert list(answer.faults) == ['missing-file']


def test_val_lists_its_keypoints_in_another_order(check_poses):
    def named(*names):
        return lambda content: content.update(categories=[dict(id=1, name='a', keypoints=names)])

    answer = check_poses(named('tip', 'left', 'right'), named('tip', 'right', 'left'))
    assert answer.kinds == {'label-order'} and 'keypoint 1' in answer.details('label-order')[0]


def test_annotation_ids_that_restart_in_each_image(check_poses):
    answer = check_poses(changing('annotations', id=1))
    assert 'replaces 5 annotations' in answer.details('wrong-id')[0] and answer.status == 1


def test_an_area_of_0_ruins_the_score(check_poses):
    answer = check_poses(val=changing('annotations', area=0))
    assert list(answer.faults) == ['ruined-score'] and 'area 0' in answer.details('ruined-score')[0]


def scored(check, **settings):
    val = poses(Path('val'), test_mode=True, **settings)
    parts = dict(val_dataloader=dict(dataset=val), val_evaluator=dict(type='CocoMetric'))
    return check(poses(Path('train')), model=None, **parts, **needs('mmpose'))


def test_a_bottom_up_model_scores_nothing_without_a_category_1(check):
    pipeline = [dict(type='LoadImage'), dict(type='PackPoseInputs', meta_keys=('id', 'img_id'))]
    settings = dict(data_mode='bottomup', pipeline=pipeline)
    assert scored(check, **settings).faults == {}

    def edit(content):
        changing('annotations', category_id=0)(content)
        del content['categories'][1:]

    answer = scored(check, edit=edit, **settings)
    assert answer.status == 1 and 'the id 1' in answer.details('ruined-score')[0]


def test_a_detectors_boxes_have_no_keypoints_to_score(check):
    found = [dict(image_id=i, category_id=1, bbox=[2, 3, 10, 10], score=1) for i in range(6)]
    Path('found.json').write_text(json.dumps(found))
    assert scored(check, bbox_file='found.json').kinds == set()


@pytest.mark.parametrize(('channels', 'kinds'), [(9, set()), (3, {'keypoint-count'})])
def test_a_head_has_a_channel_for_each_heatmap(check, tmp_path, channels, kinds):
    dataset = poses(tmp_path)
    dataset['pipeline'][3]['encoder'].update(
        type='UDPHeatmap', heatmap_size=(8, 8), heatmap_type='combined'
    )
    model = dict(head=dict(type='HeatmapHead', out_channels=channels))
    assert check(dataset, model=model, **needs('mmpose')).kinds == kinds
