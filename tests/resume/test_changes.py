import numpy as np
import pytest
import torch
from torch import nn

from mmoom.resume.changes import Changes
from mmoom.resume.plain_data import MIB, Unstorable, decoded, encoded, fingerprint


@pytest.mark.parametrize(
    'value',
    [
        {1: (2.5, 'a', b'b', None), 'set': {3, 4}},
        torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
        torch.zeros(0, 4),
        torch.tensor(True),
        np.arange(6).reshape(2, 3)[:, ::2],
        np.float32(0.1),
        torch.Size([2, 3]),
    ],
    ids=repr,
)
def test_a_value_comes_back_as_it_was(value):
    again = decoded(encoded(value)[0])
    assert (type(again), repr(again)) == (type(value), repr(value))
    assert fingerprint(again) == fingerprint(value) != fingerprint([value])


def test_a_checkpoint_cannot_name_any_class_to_build():
    with pytest.raises(Unstorable):
        decoded(('structure', 'subprocess', 'Popen', ('dict',)))


class Touchy(dict):
    def items(self):
        raise RuntimeError

    def __len__(self):
        raise RuntimeError


def test_odd_attributes_fail_nothing():
    model = nn.Sequential(nn.LazyLinear(2), nn.Identity(), nn.Identity())
    model[1].touchy, model[2].loop = Touchy(), []
    model[2].loop.append(model[2].loop)
    changes = Changes(dict(model=model))
    model[2].conjugate = torch.ones(2, dtype=torch.cfloat).conj()
    stored = changes.store(MIB)
    assert Changes(dict(model=nn.Sequential())).restore(stored) == ['Identity.conjugate']


def test_a_list_that_others_hold_is_filled_in_place():
    def build():
        model = nn.Identity()
        model.recent = [1]
        return model, model.recent, Changes(dict(model=model))

    (first, _, before), (second, held, after) = build(), build()
    first.recent.append(2)
    assert after.restore(before.store(MIB)) == []
    assert held == [1, 2] and second.recent is held
