"""The rules that a run and `mmoom check` share."""

import numpy as np
import pytest

from mmoom.data.boxes import box_flaws
from mmoom.data.classes import limits_of, values_outside


@pytest.mark.parametrize(
    ('box', 'flaw'),
    [
        ([0, 0, 200, 100], None),
        ([-1, 0, 203, 100], None),
        ([100, 0, 230, 50], 'outside'),
        ([10, 120, 20, 130], 'outside'),
        ([5, 5, 5, 9], 'empty'),
        ([9, 5, 5, 9], 'flipped'),
        ([5, 5, np.inf, 9], 'non-finite'),
        ([195, 50, 80, 10, 0.5], None),
        ([205, 50, 80, 10, 0.5], 'outside'),
        ([50, 50, -8, 10, 0], 'flipped'),
        ([0, 5, 5, 0, 10, 5, 5, 10], None),
        ([0, 0, 5, 5, 10, 10, 2, 2], 'empty'),
    ],
)
def test_boxes_in_an_image_200_wide_and_100_high(box, flaw):
    assert list(box_flaws(np.array([box], float), (100, 200))) == [flaw] * bool(flaw)


@pytest.mark.parametrize('dtype', ['int64', 'int16'])
@pytest.mark.parametrize('repeats', [1, 100], ids=['labels', 'mask'])
def test_values_outside_the_classes(dtype, repeats):
    def outside(*values):
        return values_outside(np.array([values] * repeats, dtype), 3, [255, -100])

    assert outside(0, 2, 255) == outside() == []
    assert outside(0, 3, 255) == [3]
    assert outside(256, -100, -1) == [-1, 256]


@pytest.mark.parametrize(
    ('parts', 'expected'),
    [
        ({'rpn_head RPNHead': 1, 'roi_head.bbox_head X': 3}, (3, 3)),
        ({'bbox_head RPNHead': 1}, (None, None)),
        ({'roi_head.bbox_head X': 80, 'roi_head.semantic_head X': 183}, (80, 183)),
        ({'backbone.timm_model X': 1000, 'head LinearClsHead': 10}, (10, 10)),
        ({'decode_head X': 1}, (1, 2)),
        ({'decode_head X': 150, 'auxiliary_head X': 19}, (19, 19)),
        ({'decode_head X': 19, 'auxiliary_head.2 STDCHead': 2}, (19, 19)),
        ({'bbox_head X': 80, 'language_model BertModel': None}, (None, None)),
    ],
)
def test_the_number_of_classes_comes_from_the_heads_that_read_them(parts, expected):
    assert limits_of((name, dict(num_classes=n)) for name, n in parts.items())[:2] == expected


def test_a_panoptic_head_reads_masks_of_things_and_stuff():
    semantic = dict(num_classes=54, num_things_classes=80, num_stuff_classes=53)
    parts = [('bbox_head X', dict(num_classes=80)), ('semantic_head X', semantic)]
    assert limits_of(parts)[:2] == (80, 133)
