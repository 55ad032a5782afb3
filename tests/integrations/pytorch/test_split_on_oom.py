from collections import ChainMap, OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch

from mmoom import TrainingStopped, split_on_oom
from tests.support import faults

pytestmark = pytest.mark.usefixtures('tensors_on_device')
Pair = namedtuple('Pair', 'first second')


@dataclass(frozen=True)
class Frozen:
    scores: Any
    name: str = 'frozen'
    doubled: Any = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, 'doubled', self.scores * 2)


@dataclass
class ModelOutput(OrderedDict):
    """As in transformers: the fields that aren't None are items too."""

    loss: Any = None
    logits: Any = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


class Encoding(UserDict):
    def __init__(self, data, mask=None):
        super().__init__(data)
        self.mask = mask


CONSTANT = ['cat', 'dog']


def contents(value):
    """All that a result holds, with its types, in a form that == can compare."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.tolist()
    items = value.items() if isinstance(value, Mapping) else ()
    items = enumerate(value) if isinstance(value, (list, tuple)) else items
    inside = [*items, *getattr(value, '__dict__', {}).items()]
    return type(value), [(key, contents(item)) for key, item in inside] or value


def fitting_only(most, function, sizes=None):
    def limited(rows, *args, **kwargs):
        (sizes if sizes is not None else []).append(len(rows))
        if len(rows) > most:
            faults.fail_allocation()
        return function(rows, *args, **kwargs)

    return split_on_oom(limited)


@pytest.mark.parametrize('most', [1, 3, 7])
@pytest.mark.parametrize(
    'function',
    [
        lambda x, mask, scale: x * mask * scale,
        lambda x, mask, scale: (x.cpu().numpy(), None),
        lambda x, mask, scale: dict(scores=x, levels=[x[:, :1], x[:, :2], x[:, :3], x, x]),
        lambda x, mask, scale: [dict(boxes=row[row > 9]) for row in x],
        lambda x, mask, scale: Pair(x, mask),
    ],
)
def test_the_parts_results_are_joined_to_the_wholes(function, most):
    x = torch.arange(28.0).view(7, 4)
    whole, joined = (f(x, x > 3, scale=2) for f in (function, fitting_only(most, function)))
    assert type(joined) is type(whole)
    torch.testing.assert_close(joined, whole, rtol=0, atol=0)


@pytest.mark.parametrize('most', [1, 2, 4])
@pytest.mark.parametrize(
    'function',
    [
        lambda x: {8: x, (1, 2): x * 2, None: None},
        lambda x: defaultdict(list, a=x),
        lambda x: OrderedDict([(2, x), (1, 'name')]),
        lambda x: MappingProxyType({1: x}),
        lambda x: ChainMap({1: x}),
        lambda x: Encoding({'ids': x}, mask=x > 3),
        lambda x: ModelOutput(logits=x),
        lambda x: Frozen(x),
        lambda x: SimpleNamespace(a=Pair(x, 'xyxy'), b=[]),
        lambda x: (x, 'xyxy'),
        lambda x: x.max(dim=1),
        lambda x: ['cat'] * len(x),
        lambda x: [dict(scores=row, size=row[:2]) for row in x],
        lambda x: np.ma.masked_less(x.cpu().numpy(), 5),
    ],
)
def test_any_usual_container_is_joined(function, most):
    x = torch.arange(24.0).view(8, 3)
    assert contents(fitting_only(most, function)(x)) == contents(function(x))


def test_a_list_of_prompts_is_split_and_the_split_is_remembered():
    sizes, prompts = [], [f'a photo of {index}' for index in range(8)]
    encode = fitting_only(4, lambda texts: np.array([len(text) for text in texts]), sizes)
    assert encode(prompts).tolist() == encode(prompts).tolist() == [12] * 8
    assert sizes == [8, 4, 4, 4, 4]


@pytest.mark.parametrize(
    'function',
    [
        lambda x: x.mean(),
        lambda x: [x, x],
        lambda x: [x, None],
        lambda x: [x, x.mean()],
        lambda x: [dict(level=x), dict(level=x)],
        lambda x: dict(count=len(x)),
        lambda x: ('cat',) * len(x),
        lambda x: CONSTANT,
        lambda x: f'first: {x[0]}',
        lambda x: x if x[0, 0] else None,
        lambda x: dict(a=x, b=x) if x[0, 0] else dict(a=x),
        lambda x: x[:, :1] if x[0, 0] else x,
        lambda x: object(),
    ],
)
def test_results_that_might_be_joined_wrongly_are_refused(function):
    with pytest.raises(TrainingStopped, match="isn't clear how to join"):
        fitting_only(2, function)(torch.arange(12.0).view(4, 3))


def test_a_tensor_that_each_part_overwrites_is_refused():
    buffer = torch.zeros(2, 3)
    with pytest.raises(TrainingStopped, match="isn't clear how to join"):
        fitting_only(2, buffer.copy_)(torch.arange(12.0).view(4, 3))


def test_other_errors_pass_unchanged():
    with pytest.raises(ZeroDivisionError):
        split_on_oom(lambda x: 1 / 0)(torch.ones(2))
