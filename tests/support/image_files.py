"""A small set of real image files, for a dataset that needs only mmengine."""

import json

import cv2
import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, TRANSFORMS
from mmengine.structures import BaseDataElement, InstanceData

CLASSES = ('red', 'green', 'blue')


def picture(seed=0, size=(24, 32)):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), image)
    return path


def cut(path, share=0.5):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])


@TRANSFORMS.register_module(force=True)
class LoadPicture:
    def __init__(self, flag=cv2.IMREAD_COLOR):
        self.flag = flag

    def __call__(self, results):
        with open(results['img_path'], 'rb') as file:
            image = cv2.imdecode(np.frombuffer(file.read(), np.uint8), self.flag)
        assert image is not None, f'failed to load image: {results["img_path"]}'
        return dict(results, img=image)


@TRANSFORMS.register_module(force=True)
class PackPicture:
    """`bug` is the number of a sample on which it raises. `noise` draws random numbers."""

    def __init__(self, bug=None, noise=False):
        self.bug, self.noise = bug, noise

    def __call__(self, results):
        if results['sample_idx'] == self.bug:
            raise KeyError('a bug')
        sample = BaseDataElement(metainfo=dict(img_path=results['img_path']))
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor([one['bbox'] for one in results['instances']]).reshape(-1, 4),
            labels=torch.tensor([one['bbox_label'] for one in results['instances']]).long(),
        )
        image = torch.from_numpy(np.atleast_3d(results['img']).astype('f')).permute(2, 0, 1)
        noise = torch.rand(1) + np.random.rand() if self.noise else 0
        return dict(inputs=image + noise, data_samples=sample)


@DATASETS.register_module(force=True)
class Pictures(BaseDataset):
    pass


def write_set(folder, count=8, changes=None, load=None, **pack):
    """Returns the dataset's config. `changes` maps a sample's number to fields of its record."""
    records = []
    for index in range(count):
        save(folder / f'{index}.png', picture(index))
        instances = [dict(bbox=[2.0, 3.0, 12.0, 13.0], bbox_label=index % 3)]
        record = dict(img_path=f'{index}.png', height=24, width=32, instances=instances)
        records.append({**record, **(changes or {}).get(index, {})})
    listing = dict(metainfo=dict(classes=CLASSES), data_list=records)
    (folder / 'set.json').write_text(json.dumps(listing))
    pipeline = [dict(type='LoadPicture', **(load or {})), dict(type='PackPicture', **pack)]
    return dict(type='Pictures', data_root=str(folder), ann_file='set.json', pipeline=pipeline)
