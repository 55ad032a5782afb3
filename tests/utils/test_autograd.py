import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mmoom.utils import autograd
from mmoom.utils.torch_private import saved_slots, storage_of


def chain(start, length, saved):
    for _ in range(length):
        start = start.sin()  # it saves its input
        saved.append(StorageWeakRef(storage_of(start)))
    return start


def test_after_a_backward_that_failed_halfway_all_is_freed_and_few_nodes_are_asked(monkeypatch):
    saved, asked = [], []
    middle = chain(torch.ones(4, requires_grad=True), 5, saved)
    middle.register_hook(lambda _: 1 / 0)
    later = chain(middle, 25, saved)
    loss, unused = chain(later, 25, saved).sum(), chain(later, 3, saved).sum()
    del middle, later
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert not all(one.expired() for one in saved)
    monkeypatch.setattr(autograd, 'saved_slots', lambda one: asked.append(one) or saved_slots(one))
    autograd.release_saved_tensors([loss, unused])
    assert all(one.expired() for one in saved) and len(asked) < 20


def test_an_empty_slot_does_not_hide_the_others():
    values = torch.ones(2, 2, requires_grad=True) * 2
    saved = StorageWeakRef(storage_of(values))
    result = torch.nn.functional.layer_norm(values, [2])  # its weight and bias are None
    del values
    autograd.release_saved_tensors([result])
    assert saved.expired()
