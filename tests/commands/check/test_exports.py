"""`mmoom check` gives the real cause for what labelling tools and editors write."""

from pathlib import Path

import pytest

from tests.support.annotated import ANNOTATIONS, LOAD, PACK, changing, coco, needs, voc

RUNS = dict(size=[24, 32], counts=[51, 10, 14, 10, 683])


def rewrite(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_cvats_brush_masks_are_crowds(check, tmp_path):
    def with_crowds(*places):
        edit = changing('annotations', *places, iscrowd=1, segmentation=RUNS)
        return check(coco(tmp_path, edit=edit), **needs('mmdet'))

    answer = with_crowds()
    assert answer.kinds == {'all-ignored'} and 'iscrowd=1' in answer.details('all-ignored')[0]
    assert with_crowds(0, 3).kinds == {'crowds', 'dropped-box'}
    answer = with_crowds(0)
    assert (answer.faults, answer.kinds) == ({}, {'dropped-box'})


@pytest.mark.parametrize('filter_cfg', [None, dict(min_size=8)])
def test_labelimgs_zero_sizes(check, tmp_path, filter_cfg):
    dataset = dict(voc(tmp_path), filter_cfg=filter_cfg)
    rewrite('Annotations/1.xml', '32</width><height>24', '0</width><height>0')
    answer = check(dataset, **needs('mmdet'))
    assert (answer.faults, answer.kinds) == ({'zero-size': ['1.jpg']}, {'zero-size'})


def test_labelmes_empty_tags(check, tmp_path):
    dataset = voc(tmp_path)
    for path in Path('Annotations').iterdir():
        rewrite(path, '<bndbox>', '<pose/><difficult/><bndbox>')
    answer = check(dataset, **needs('mmdet'))
    assert answer.kinds == {'damaged-annotation'}
    assert all('<difficult> tag is empty' in one for one in answer.details('damaged-annotation'))


def test_roboflows_doubled_name_is_a_fault_unless_the_head_has_room(check, tmp_path):
    def doubled(content):
        content['categories'].insert(0, dict(id=9, name='red'))

    dataset = coco(tmp_path, edit=doubled)
    assert check(dataset, **needs('mmdet')).kinds == {'doubled-class'}
    assert check(dataset, classes=4, **needs('mmdet')).faults == {}


@pytest.mark.parametrize(
    ('name', 'words'),
    [
        ('.\\1.png', 'backslashes'),
        ('1.PNG', 'capital letters'),
        ('1.jpg', 'suffix'),
        ('%31.png', 'URL'),
    ],
)
def test_a_name_that_is_spelt_otherwise_than_its_file(check, tmp_path, name, words):
    answer = check(coco(tmp_path, edit=changing('images', 1, file_name=name)), **needs('mmdet'))
    (detail,) = answer.details('missing-file')
    assert words in detail and f'{tmp_path}/1.png exists' in detail


def test_a_list_of_samples_as_an_editor_saves_it(check, tmp_path):
    dataset = voc(tmp_path)
    Path('ids.txt').write_bytes('0\r\n1 \r\n2\r\n3\r\n4\r\n5\r\n\r\n'.encode('utf-8-sig'))
    mark, space, blank = check(dataset, **needs('mmdet')).details('missing-file')
    assert 'byte order mark' in mark and 'spaces' in space and 'blank line' in blank


@pytest.mark.parametrize(
    ('encoding', 'words'), [('utf-8-sig', 'order mark'), ('utf-16', 'not UTF-8')]
)
def test_a_file_that_the_toolbox_cannot_decode_is_named(check, tmp_path, encoding, words):
    dataset, path = coco(tmp_path), tmp_path / 'coco.json'
    path.write_text(path.read_text(), encoding)
    answer = check(dataset, **needs('mmdet'))
    assert answer.status == 2 and str(path) in answer.err and words in answer.err


def shift_categories(content):
    for category in content['categories']:
        category['id'] += 1


@pytest.mark.parametrize(
    ('edit', 'kind', 'is_fault'),
    [
        (changing('annotations', 1, image_id='1'), 'wrong-id', True),
        (changing('annotations', category_id='1'), 'wrong-id', True),
        (changing('images', 1, id=0), 'wrong-id', True),
        (shift_categories, 'wrong-id', True),
        (changing('annotations', 1, image_id=77), 'orphan', False),
        (changing('annotations', 1, category_id=77), 'orphan', False),
    ],
)
def test_ids_that_match_nothing(check, tmp_path, edit, kind, is_fault):
    answer = check(coco(tmp_path, edit=edit), **needs('mmdet'))
    assert kind in answer.kinds and list(answer.faults) == [kind] * is_fault


def test_instance_masks(check, tmp_path):
    def with_masks(masks, **loader):
        def edit(content):
            for place, mask in enumerate(masks):
                changing('annotations', place, segmentation=mask)(content)

        pipeline = [LOAD, dict(ANNOTATIONS, with_mask=True, **loader), PACK]
        return check(coco(tmp_path, edit=edit, pipeline=pipeline), **needs('mmdet'))

    answer = with_masks([RUNS, [[2, 3, 12, 13]], [[2, 3, 4, 3, 4, 5], [8, 8, 12, 8, 12, 13]]])
    assert (answer.faults, answer.notes['dropped-mask']) == ({}, ['1.png'])
    assert 'poly2mask' in with_masks([RUNS] * 6, poly2mask=False).details('all-ignored')[0]
    bad = {
        'no segmentation': [],
        'one flat list': [2, 3, 12, 3, 12, 13],
        'the size [32, 24]': dict(RUNS, size=[32, 24]),
        'not a finite number': [[2, 3, 12, 3, 12, float('nan')]],
        'not pixels': [[0.1, 0.1, 0.4, 0.1, 0.4, 0.5]],
        'outside its box': [[20, 3, 30, 3, 30, 13]],
    }
    answer = with_masks(list(bad.values()))
    assert answer.kinds == {'instance-mask'}
    found = [words in detail for words, detail in zip(bad, answer.details('instance-mask'))]
    assert found == [True] * len(bad)
