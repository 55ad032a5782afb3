"""Find a dataset's heaviest samples, without loading all of a large one."""

from __future__ import annotations

import copy
import heapq
import itertools
import random
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from mmoom.integrations.mmengine.targets import targets_of
from mmoom.utils.trees import tensors_in

_MAX_ANNOTATIONS = 200_000
_CANDIDATES = 16  # for each criterion
# Enough draws for a random pipeline to produce its largest scale.
_MIN_DRAWS = 256
_MAX_DRAWS = 20_000
_MAX_VALUES = 2**31  # about 700 images of 1333 x 800
_MAX_KEPT = 32  # the masks of an image with many instances can take 100 MB


class Weight(NamedTuple):
    height: int
    width: int
    values: int
    instances: int

    @property
    def overall(self) -> int:
        return self.values * (1 + self.instances)


# A batch is padded to its tallest and its widest image, which may be two images.
_EXTREMES: list[Callable[[Weight], Any]] = [
    lambda weight: (weight.height, weight.overall),
    lambda weight: (weight.width, weight.overall),
    lambda weight: (weight.values, weight.overall),
    lambda weight: (weight.instances, weight.overall),
]


@dataclass(eq=False)
class Draw:
    index: int
    weight: Weight
    sample: Any


class Pool:
    """The heaviest of the samples that may share a batch."""

    def __init__(self) -> None:
        self.extremes: list[Draw] = []
        self._heaviest: dict[int, Draw] = {}

    def offer(self, draw: Draw) -> None:
        candidates = [*self.extremes, draw]
        winners = [max(candidates, key=lambda one: key(one.weight)) for key in _EXTREMES]
        self.extremes = list(dict.fromkeys(winners))
        self._heaviest[draw.index] = max(self._heaviest.get(draw.index, draw), draw, key=_overall)
        if len(self._heaviest) > _MAX_KEPT:
            del self._heaviest[min(self._heaviest.values(), key=_overall).index]

    def batches(self, size: int) -> Iterator[list[Any]]:
        """Yields copies, because training steps change their targets in place."""
        taken = {draw.index for draw in self.extremes}
        others = [draw for draw in self._heaviest.values() if draw.index not in taken]
        others.sort(key=_overall, reverse=True)
        # Fill with lighter samples: training never repeats a rare heavy image in one batch.
        filler = itertools.cycle(others[len(others) // 2 :] or self.extremes)
        for first in itertools.combinations(self.extremes, min(size, len(self.extremes))):
            draws = itertools.islice(itertools.chain(first, others, filler), size)
            yield [copy.deepcopy(draw.sample) for draw in draws]


class Survey:
    """`by_orientation`: the sampler never puts portraits and landscapes in one batch."""

    def __init__(self, by_orientation: bool) -> None:
        self.seen: set[int] = set()
        self.annotations_read = 0
        self._by_orientation = by_orientation
        self._pools: dict[Any, Pool] = {}
        self._pipelines = 0

    def look_through(self, dataset: Any) -> None:
        """Call it once for each pipeline that the dataset will have."""
        self._pipelines += 1
        order = random.Random(0).sample(range(len(dataset)), min(len(dataset), _MAX_ANNOTATIONS))
        annotated = {
            index: weight for index in order if (weight := _weight_from_annotations(dataset, index))
        }
        self.annotations_read = len(annotated)
        candidates = _candidates(annotated)
        # Load each candidate several times, as each draw may give another scale or crop.
        first = [*candidates, *candidates, *candidates]
        values = 0
        for count, index in enumerate(itertools.chain(first, itertools.cycle(order))):
            at_limit = values > _MAX_VALUES or count >= min(len(first) + len(order), _MAX_DRAWS)
            if at_limit and count >= _MIN_DRAWS:
                return
            sample = dataset[index]
            weight = _weigh(sample)
            values += weight.values
            shape = annotated.get(index, weight)
            group = self._pipelines, self._by_orientation and shape.width < shape.height
            self._pools.setdefault(group, Pool()).offer(Draw(index, weight, sample))
            self.seen.add(index)

    def batches(self, size: int) -> Iterator[list[Any]]:
        for pool in self._pools.values():
            yield from pool.batches(size)

    def extremes(self) -> Sequence[Draw]:
        return [draw for pool in self._pools.values() for draw in pool.extremes]


def _overall(draw: Draw) -> int:
    return draw.weight.overall


def _weigh(sample: Any) -> Weight:
    images = tensors_in(sample.get('inputs', sample) if isinstance(sample, dict) else sample)
    height, width = (1, 1, *max((image.shape for image in images), key=len, default=()))[-2:]
    values = sum(image.numel() for image in images)
    return Weight(height, width, values, targets_of(sample).count)


def _weight_from_annotations(dataset: Any, index: int) -> Weight | None:
    if not hasattr(dataset, 'get_data_info'):
        return None
    info = dataset.get_data_info(index)
    height, width = int(info.get('height') or 1), int(info.get('width') or 1)
    weight = Weight(height, width, height * width, len(info.get('instances') or ()))
    return weight if weight.overall > 1 else None


def _candidates(annotated: dict[int, Weight]) -> list[int]:
    """A resize that keeps the ratio makes the most elongated image the longest one."""
    keys = [*_EXTREMES, lambda w: w.height / w.width, lambda w: w.width / w.height]
    found: list[int] = []
    for key in keys:
        found += heapq.nlargest(_CANDIDATES, annotated, key=lambda index: key(annotated[index]))
    return list(dict.fromkeys(found))
