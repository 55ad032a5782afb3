"""Each of these fails if the private name behind it moves."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import binary_cross_entropy
from torch.utils.data import DataLoader

from mmoom.distributed.private import COLLECTIVES
from mmoom.utils import torch_private as private


def test_versions_copies_and_norms():
    tensor = torch.tensor([3.0, 4.0])
    before, (copy,), flat = (
        private.version(tensor),
        private.copies([tensor]),
        private.flatten([tensor]),
    )
    assert float(private.norms([tensor])[0]) == 5
    tensor.zero_()
    assert private.version(tensor) > before
    assert copy.tolist() == flat.tolist() == [3, 4]
    assert private.flatten([torch.ones(2, 2), torch.zeros(())]).tolist() == [1, 1, 1, 1, 0]


def test_modules_buffers_and_hooks():
    shared = nn.BatchNorm1d(2)
    model = nn.Sequential(shared, nn.Sequential(nn.ReLU(), shared))
    assert sorted(map(id, private.all_modules(model))) == sorted(map(id, model.modules()))
    assert private.buffers_of(shared) is vars(shared)[private.BUFFERS]
    assert private.buffers_of(shared)['running_var'] is shared.running_var
    assert isinstance(nn.SyncBatchNorm(2), private.BatchNorm) and not private.has_hooks(shared)
    shared.register_forward_hook(print)
    assert private.has_hooks(shared)


def test_a_view_has_its_bases_storage():
    base = torch.ones(10)
    storages = [private.storage_of(tensor) for tensor in (base, base[2:], base.clone())]
    first, view, other = map(private.storage_id, storages)
    assert first == view != other and storages[1].nbytes() == 40


def test_saved_tensors_can_be_reached():
    result = torch.ones(2, requires_grad=True).exp()
    (slot,) = private.saved_slots(result.grad_fn)
    slot.register_hooks(lambda _: None, lambda _: torch.zeros(2))
    assert not result.grad_fn(torch.ones(2)).any()


@pytest.mark.parametrize('loss', [F.binary_cross_entropy, binary_cross_entropy, nn.BCELoss()])
def test_every_spelling_of_binary_cross_entropy_is_wrapped(loss):
    with private.wrapped_bce(lambda *_: 'wrapped'):
        assert loss(torch.rand(2), torch.rand(2)) == 'wrapped'


@pytest.mark.parametrize('allowed', [True, False])
def test_autocast_made_earlier_can_be_turned_off(allowed):
    multiply = torch.autocast('cpu', dtype=torch.bfloat16)(torch.mm)
    with private.vetted_autocast(lambda: allowed):
        dtype = multiply(torch.ones(1, 1), torch.ones(1, 1)).dtype
    assert dtype == (torch.bfloat16 if allowed else torch.float32)


def test_a_mode_sees_operators_except_outside_modes():
    seen = []

    class Note(private.OperatorMode):
        def dispatch(self, operator, args, kwargs):
            seen.append(operator)
            return operator(*args, **kwargs)

    with Note():
        tensor = torch.Tensor([1, 2]).sin()
        with private.outside_modes():
            tensor.cos()
    assert torch.ops.aten.sin.default in seen and torch.ops.aten.cos.default not in seen
    assert torch.Tensor([1, 2]).tolist() == [1, 2]


def test_persistent_workers_can_be_replaced():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    first = iter(loader)
    private.stop_workers(loader)
    assert iter(loader) is not first


def test_the_collectives_that_models_use_are_found():
    assert {'allreduce', 'broadcast', 'barrier', 'allgather', '_allgather_base'} <= set(COLLECTIVES)


def test_a_storage_is_shared_while_a_tensor_uses_it():
    tensor = torch.ones(4)
    storage = private.storage_of(tensor)
    first_release = '2.1' if torch.version.cuda else '2.8'
    assert private.is_shared(storage) == (torch.__version__ >= first_release)
    del tensor
    assert not private.is_shared(storage)


def test_an_operators_schema_tells_views_and_writes():
    aten, tensor = torch.ops.aten, torch.ones(2)
    operators = (aten.view.default, aten.add_.Tensor, aten.add.Tensor)
    assert list(map(private.is_view, operators)) == [True, False, False]
    assert private.written_arguments(aten.add_.Tensor, (tensor, 1), {}) == [tensor]


def test_an_optimizers_foreach_step_is_wrapped():
    weight, steps = nn.Parameter(torch.ones(2)), []
    weight.grad = torch.ones(2)
    with private.wrapped_foreach_steps(lambda step, *_, **__: steps.append(step)):
        torch.optim.Adam([weight], foreach=True).step()
    assert len(steps) == 1 and weight.tolist() == [1, 1]
