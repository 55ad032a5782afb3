import random

import torch

from mmoom.commands.fit.heaviest_samples import Survey


class Annotated:
    """Like a BaseDataset. `shapes` maps an index to another height and width."""

    def __init__(self, length, shapes, scales=(1,)):
        self.length, self.shapes, self.scales = length, shapes, scales
        self.loads, self.random = 0, random.Random(0)

    def __len__(self):
        return self.length

    def get_data_info(self, index):
        height, width = self.shapes.get(index, (100, 100))
        return dict(height=height, width=width, instances=[])

    def __getitem__(self, index):
        self.loads += 1
        scale = self.random.choice(self.scales)
        sides = (side * scale for side in self.shapes.get(index, (100, 100)))
        return dict(inputs=torch.zeros((), dtype=torch.uint8).expand(300, *sides))


def padded_shapes(dataset, by_orientation=False):
    survey = Survey(by_orientation)
    survey.look_through(dataset)
    batches = [[sample['inputs'].shape for sample in batch] for batch in survey.batches(2)]
    return {(max(s[1] for s in batch), max(s[2] for s in batch)) for batch in batches}


def test_annotations_find_the_tallest_and_widest_without_loading_the_rest():
    dataset = Annotated(30_000, {123: (300, 50), 29_000: (50, 200)})
    assert (300, 200) in padded_shapes(dataset)
    assert dataset.loads < 1000


def test_portraits_and_landscapes_stay_apart_if_the_sampler_keeps_them_so():
    dataset = Annotated(50, {1: (300, 50), 2: (50, 200)})
    assert padded_shapes(dataset, by_orientation=True) == {(300, 50), (100, 200)}


def test_a_random_pipeline_is_measured_at_its_largest_scale():
    assert padded_shapes(Annotated(2, {}, scales=range(1, 12))) == {(1100, 1100)}
