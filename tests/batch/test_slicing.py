"""Batches as other libraries make them are split by sample, and unclear ones are not."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch import nn

from mmoom.integrations.mmengine.batch_layout import select
from tests.support.faults import fail_allocation
from tests.support.runs import assert_same
from tests.support.small import events_in, guard_for

X, Y = torch.randn(4, 4, 8, generator=torch.Generator().manual_seed(0)), torch.arange(4.0)
Pair = namedtuple('Pair', 'x y')


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Movable:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def to(self, device):
        return self


def ultralytics(*owners):
    rows = torch.tensor(owners).float()
    values = torch.arange(len(rows)).float()[:, None]
    return dict(batch_idx=rows, cls=values, img=X[:, None], im_file=tuple('abcd'))


def summed(images, owners, values):
    return images, torch.zeros(len(images)).index_add(0, owners.long(), values)


def from_ultralytics(batch):
    return summed(batch['img'][:, 0], batch['batch_idx'], batch['cls'][:, 0])


def by_key(batch):
    return batch['x'], batch['y']


def by_name(batch):
    return batch.x, batch.y


TABLE = torch.tensor([[owner, 1, 0.1 * i, 0, 0, 0] for i, owner in enumerate([0, 0, 1, 3, 3])])
CLEAR = {
    'UserDict': (UserDict(x=X, y=Y), by_key),
    'read-only mapping': (MappingProxyType(dict(x=X, y=Y)), by_key),
    'tokens and labels': ((UserDict(x=X), Y), lambda b: (b[0]['x'], b[1])),
    'named tuple': (Pair(X, X[:, 0, 0]), by_name),
    'dataclass': (Record(X, Y), by_name),
    'object': (Movable(X, Y), by_name),
    'clips': (dict(x=list(X), y=Y), lambda b: (torch.stack(b['x']), b['y'])),
    'batch_idx': (ultralytics(0, 0, 0, 1, 3, 3, 3), from_ultralytics),
    'as many instances as images': (ultralytics(0, 0, 0, 3), from_ultralytics),
    'no instances': (ultralytics(), from_ultralytics),
    'YOLOv5': ([X, TABLE, tuple('abcd')], lambda b: summed(b[0], b[1][:, 0], b[1][:, 2])),
    'as the advice says': (
        [dict(x=x, y=y) for x, y in zip(X, Y)],
        lambda b: (torch.stack([s['x'] for s in b]), torch.stack([s['y'] for s in b])),
    ),
}
UNCLEAR = {
    'masks of instances or of images': dict(ultralytics(0, 0, 0, 3), masks=X),
    'boxes with no owner': dict(img=X, boxes=torch.ones(7, 4)),
    'six columns that start with no index': dict(img=X, boxes=TABLE + 0.5),
    'four views of four images': dict(views=[X[:, None]] * 4, y=Y),
    'two views of two rows': dict(views=[X[0, :2], X[1, :2]], y=Y[:2]),
}


def weights(batch, unpack, most):
    torch.manual_seed(0)
    model = nn.Linear(8, 1)

    def loss(batch):
        x, y = unpack(batch)
        if len(x) > most:
            fail_allocation()
        return (model(x).mean((1, 2)) - y).square().mean()

    guard = guard_for(model)
    guard.step(loss, batch)
    assert not guard.skipped
    return model.state_dict()


@pytest.mark.parametrize('name', CLEAR)
def test_a_split_batch_gives_the_update_of_the_whole(name):
    assert_same(weights(*CLEAR[name], most=2), weights(*CLEAR[name], most=4), atol=1e-6)


@pytest.mark.parametrize('name', UNCLEAR)
def test_an_unclear_layout_is_never_split_and_the_log_says_how_to_tell(tmp_path, name):
    def loss(batch):
        assert batch is UNCLEAR[name]
        fail_allocation()

    guard = guard_for(nn.Linear(8, 1), log_dir=tmp_path)
    guard.step(loss, UNCLEAR[name])
    (event,) = events_in(tmp_path, 'data')
    assert guard.skipped and event['cause'] == 'layout' and 'list of dicts' in event['message']


def test_the_hooks_split_such_batches_too():
    targets = dict(batch_idx=torch.tensor([0, 2, 2, 3, 3]), cls=torch.arange(5))
    part = select(UserDict(inputs=X, data_samples=targets), [2, 3])
    assert torch.equal(part['inputs'], X[2:])
    assert {key: value.tolist() for key, value in part['data_samples'].items()} == dict(
        batch_idx=[0, 0, 1, 1], cls=[1, 2, 3, 4]
    )
