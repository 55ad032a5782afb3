"""Tiny sets in the toolboxes' own formats. Each function returns its dataset's config."""

import json

import numpy as np
import pytest

from tests.support.image_files import CLASSES, picture, save

LOAD, ANNOTATIONS = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')
PACK = dict(type='mmdet.PackDetInputs', meta_keys=('img_path',))


def needs(toolbox):
    pytest.importorskip(f'{toolbox}.datasets')
    return dict(default_scope=toolbox)


def coco(folder, boxes=None, names=CLASSES, edit=None, **settings):
    """Six images of one box each. `boxes` has other ones, as x, y, width, height.

    `edit` changes the content of the file, in place.
    """
    images, annotations = [], []
    for index in range(6):
        save(folder / f'{index}.png', picture([index, *folder.name.encode()]))
        images.append(dict(id=index, file_name=f'{index}.png', height=24, width=32))
        box = (boxes or {}).get(index, [2, 3, 10, 10])
        ids = dict(id=index, image_id=index, category_id=index % 3)
        outline = [[2, 3, 12, 3, 12, 13, 2, 13]]
        annotations.append(dict(ids, bbox=box, area=9, iscrowd=0, segmentation=outline))
    categories = [dict(id=index, name=name) for index, name in enumerate(CLASSES)]
    content = dict(info={}, images=images, annotations=annotations, categories=categories)
    if edit:
        edit(content)
    (folder / 'coco.json').write_text(json.dumps(content))
    return {
        'type': 'CocoDataset',
        'data_root': str(folder),
        'ann_file': 'coco.json',
        'data_prefix': dict(img=''),
        'metainfo': dict(classes=names),
        'filter_cfg': dict(filter_empty_gt=True),
        'pipeline': [LOAD, ANNOTATIONS, PACK],
        **settings,
    }


def voc(folder, boxes=None, names=CLASSES):
    (folder / 'Annotations').mkdir()
    for index in range(6):
        save(folder / f'JPEGImages/{index}.jpg', picture(index))
        box = (boxes or {}).get(index, [2, 3, 12, 13])
        ends = ''.join(f'<{k}>{v}</{k}>' for k, v in zip(['xmin', 'ymin', 'xmax', 'ymax'], box))
        (folder / f'Annotations/{index}.xml').write_text(
            '<annotation><size><width>32</width><height>24</height></size><object>'
            f'<name>{CLASSES[index % 3]}</name><bndbox>{ends}</bndbox></object></annotation>'
        )
    (folder / 'ids.txt').write_text('0\n1\n2\n3\n4\n5\n')
    return dict(
        type='XMLDataset',
        data_root=str(folder),
        ann_file='ids.txt',
        data_prefix=dict(sub_data_root=''),
        metainfo=dict(classes=names),
        pipeline=[LOAD, ANNOTATIONS, PACK],
    )


def masks(folder, values=(0, 1, 2, 255), **settings):
    for index in range(8):
        save(folder / f'images/{index}.jpg', picture(index))
        save(folder / f'masks/{index}.png', np.resize(np.uint8(values), (24, 32)))
    return dict(
        type='BaseSegDataset',
        data_root=str(folder),
        data_prefix=dict(img_path='images', seg_map_path='masks'),
        metainfo=dict(classes=CLASSES, palette=[[0] * 3] * 3),
        pipeline=[LOAD, ANNOTATIONS, dict(type='PackSegInputs')],
        **settings,
    )


def changing(listed, *places, **fields):
    """An `edit` that sets fields in one of a COCO file's lists. None deletes a field."""

    def edit(content):
        for place in places or range(len(content[listed])):
            changed = {**content[listed][place], **fields}
            content[listed][place] = {k: v for k, v in changed.items() if v is not None}

    return edit


def poses(folder, edit=None, **settings):
    """Three keypoints for each box, as a top-down model of mmpose reads them."""

    def with_keypoints(content):
        points = [3, 4, 2, 10, 6, 2, 6, 12, 1]
        changing('annotations', category_id=1, keypoints=points, num_keypoints=3)(content)
        if edit:
            edit(content)

    skeleton = dict(
        dataset_name='triangles',
        keypoint_info={i: dict(name=f'{i}', id=i, type='', swap='') for i in range(3)},
        skeleton_info={},
        joint_weights=[1.0] * 3,
        sigmas=[0.05] * 3,
    )
    codec = dict(type='RegressionLabel', input_size=(16, 16))
    pipeline = [
        dict(type='LoadImage'),
        dict(type='GetBBoxCenterScale'),
        dict(type='TopdownAffine', input_size=(16, 16)),
        dict(type='GenerateTarget', encoder=codec),
        dict(type='PackPoseInputs'),
    ]
    own = dict(metainfo=skeleton, pipeline=pipeline, filter_cfg=None)
    return coco(folder, edit=with_keypoints, **{**own, **settings})
