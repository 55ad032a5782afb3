"""A detection set that is drawn on demand, with faults in chosen samples."""

import torch
from mmengine.evaluator import BaseMetric
from mmengine.registry import DATASETS, METRICS
from mmengine.structures import BaseDataElement, InstanceData


def file_name(index):
    return f'image_{index:04d}.png'


@DATASETS.register_module(force=True)
class Rectangles(torch.utils.data.Dataset):
    """Sample i depends on i alone, and leaves the global random state alone.

    faults: index to 'nan' (one pixel), 'huge' (pixels x 1e20), 'bright' (x 256), 'flat_box',
        'nan_box' or 'empty'.
    sizes: index to another side length. crowds: index to a number of boxes.
    transforms: callables that each take and return the packed sample.
    """

    metainfo = dict(classes=('red', 'green', 'blue'))

    def __init__(
        self, length, size, toolbox=None, faults=None, sizes=None, crowds=None, transforms=()
    ):
        self.length, self.size, self.toolbox = length, size, toolbox
        self.faults, self.sizes, self.crowds = faults or {}, sizes or {}, crowds or {}
        self.transforms = list(transforms)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        size = self.sizes.get(index, self.size)
        rng = torch.Generator().manual_seed(index)
        count = self.crowds.get(index, 1 + index % 3)
        corners = torch.rand(count, 2, generator=rng) * size / 2
        sides = (0.25 + 0.24 * torch.rand(count, 2, generator=rng)) * size
        boxes = torch.cat([corners, corners + sides], 1)
        labels = torch.randint(3, (count,), generator=rng)
        image = torch.randint(96, (3, size, size), generator=rng, dtype=torch.uint8)
        for (left, top, right, bottom), label in zip(boxes.int().tolist(), labels):
            image[label, top:bottom, left:right] = 220

        fault = self.faults.get(index)
        if fault == 'nan':
            image = image.float()
            image[:, 5, 5] = float('nan')
        elif fault == 'huge':
            image = image.float() * 1e20
        elif fault == 'bright':
            image = image.float() * 256
        elif fault == 'empty':
            boxes, labels = boxes[:0], labels[:0]
        elif fault == 'flat_box':
            boxes[0, 2:] = boxes[0, :2]
        elif fault == 'nan_box':
            boxes[0] = float('nan')

        packed = dict(inputs=image, data_samples=self._sample(index, size, boxes, labels))
        for transform in self.transforms:
            packed = transform(packed)
        return packed

    def _sample(self, index, size, boxes, labels):
        sample_type = BaseDataElement
        if self.toolbox is not None:
            from mmdet.structures import DetDataSample as sample_type
            from mmdet.structures.bbox import HorizontalBoxes

            boxes = HorizontalBoxes(boxes)
        if self.toolbox == 'mmrotate':
            import mmrotate.structures  # noqa: F401 (registers 'rbox')

            boxes = boxes.convert_to('rbox')
        sample = sample_type(
            metainfo=dict(
                img_id=index,
                img_path=f'data/{file_name(index)}',
                img_shape=(size, size),
                ori_shape=(size, size),
                scale_factor=(1.0, 1.0),
            )
        )
        sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        return sample


@METRICS.register_module(force=True)
class Predictions(BaseMetric):
    """Keeps the last evaluation's samples in `seen`, in the order that they came."""

    default_prefix = 'test'

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        self.seen = list(results)
        return dict(count=len(results))
