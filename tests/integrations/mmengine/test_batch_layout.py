"""mmyolo's batches have a table with a row for each instance, in place of data samples."""

import pytest
import torch

from mmoom.batch.slicing import UnknownLayout
from mmoom.integrations.mmengine.batch_layout import select


def yolo_batch(owners, **more):
    table = torch.tensor([[owner, 7, row, 0, 9, 9] for row, owner in enumerate(owners)])
    targets = dict(bboxes_labels=table.float().view(-1, 6), **more)
    return dict(inputs=torch.arange(3.0).view(3, 1, 1, 1), data_samples=targets)


def test_instances_follow_their_samples_and_are_renumbered():
    batch = yolo_batch([0, 0, 2, 2], masks=torch.arange(4), img_metas=['a', 'b', 'c'])
    part = select(batch, [2, 1, 0])
    targets = part['data_samples']
    assert part['inputs'].flatten().tolist() == [2, 1, 0]
    assert targets['bboxes_labels'][:, [0, 2]].tolist() == [[0, 2], [0, 3], [2, 0], [2, 1]]
    assert targets['masks'].tolist() == [2, 3, 0, 1] and targets['img_metas'] == ['c', 'b', 'a']
    assert batch['data_samples']['bboxes_labels'][:, 0].tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize(('owners', 'taken'), [([], []), ([0, 1, 2], [1]), ([1, 1, 2], [0, 1])])
def test_a_table_may_be_empty_or_as_long_as_the_batch(owners, taken):
    table = select(yolo_batch(owners), [1])['data_samples']['bboxes_labels']
    assert table[:, [0, 2]].tolist() == [[0, row] for row in taken]


def test_masks_that_may_be_of_images_or_of_instances_are_not_split():
    with pytest.raises(UnknownLayout):
        select(yolo_batch([1, 1, 2], masks=torch.ones(3, 2, 2)), [1])
