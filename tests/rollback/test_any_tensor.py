"""Any legal tensor may be in the batch, a buffer or a frozen parameter."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.runs import assert_same
from tests.support.small import Backward, guard_for, network, to_nan

pytestmark = pytest.mark.only_on('cpu', reason='most of these kinds exist only on the CPU')


def inference(_):
    with torch.inference_mode():
        return torch.ones(8, 2)


def read_only(folder):
    np.save(folder / 'values.npy', np.full((8, 2), math.nan, 'float32'))
    return torch.from_numpy(np.load(folder / 'values.npy', mmap_mode='r'))


class Subclass(torch.Tensor):
    pass


KINDS = dict(
    sparse=lambda _: torch.eye(8).to_sparse(),
    csr=lambda _: torch.eye(8).to_sparse_csr(),
    complex=lambda _: torch.ones(8, 2, dtype=torch.cfloat),
    conjugate=lambda _: torch.ones(8, 2, dtype=torch.cdouble).conj(),
    half=lambda _: torch.ones(8, 2, dtype=torch.half),
    bool=lambda _: torch.ones(8, 2, dtype=torch.bool),
    float8=lambda _: torch.ones(8, 2).to(getattr(torch, 'float8_e4m3fn', torch.bfloat16)),
    uint16=lambda _: torch.ones(8, 2).to(getattr(torch, 'uint16', torch.uint8)),
    quantized=lambda _: torch.quantize_per_tensor(torch.ones(8, 2), 0.1, 0, torch.qint8),
    mkldnn=lambda _: torch.ones(8, 2).to_mkldnn(),
    nested=lambda _: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    meta=lambda _: torch.ones(8, 2, device='meta'),
    empty=lambda _: torch.ones(8, 0),
    scalar=lambda _: torch.ones(()),
    expanded=lambda _: torch.ones(1).expand(8, 2**13),
    overlapping=lambda _: torch.arange(10.0).unfold(0, 3, 1),
    subclass=lambda _: torch.ones(8, 2).as_subclass(Subclass),
    inference=inference,
    read_only=read_only,
)


@pytest.mark.parametrize('place', ['batch', 'buffer', 'parameter', 'attribute'])
@pytest.mark.parametrize('kind', KINDS)
def test_it_passes_through_a_retry_a_recomputed_block_and_a_skip(tmp_path, kind, place):
    tensor = KINDS[kind](tmp_path)
    if place == 'parameter':
        if kind in ('read_only', 'inference', 'subclass'):
            tensor = torch.ones(2**16)  # NaN weights are refused, and the others can't be wrapped
        tensor = nn.Parameter(tensor, requires_grad=False)

    def weights(has_faults):
        model = network()
        if place == 'buffer':
            model[1].register_buffer('odd', tensor)
        elif place != 'batch':
            model[1].odd = tensor
        guard = guard_for(model, exact_only=True)
        memory, nan = Backward(model[0].weight), Backward(model[0].bias, 0, to_nan)
        for step, rows in enumerate(torch.randn(4, 8, 16)):
            memory.times, nan.times = has_faults * (step in (0, 3)), 9 * (step == 2)
            if has_faults or step != 2:
                guard.step(
                    lambda x, _: model(x).square().mean(), rows, tensor if place == 'batch' else 0
                )
        assert guard.state_dict()['skips']['total'] == has_faults
        return {name: one for name, one in model.named_parameters() if one.requires_grad}

    assert_same(weights(True), weights(False))


@pytest.mark.parametrize('kind', ['sparse', 'complex'])
def test_such_gradients_are_kept_through_a_retry_in_an_accumulation_window(kind):
    def weights(times):
        torch.manual_seed(0)
        model = nn.Embedding(10, 4, sparse=True)
        if kind == 'complex':
            model = nn.Linear(4, 4, dtype=torch.cfloat)
        rows = torch.arange(4) if kind == 'sparse' else torch.ones(4, 4, dtype=torch.cfloat)
        guard, fault = guard_for(model, accumulate=2), Backward(model.weight)
        for step in range(4):
            fault.times = times * (step == 1)
            guard.step(lambda x: model(x).abs().mean(), rows)
        return model.state_dict()

    assert_same(weights(1), weights(0))
