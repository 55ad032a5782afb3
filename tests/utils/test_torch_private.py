"""Each of these fails if the private name behind it moves."""

import torch
from torch import nn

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
