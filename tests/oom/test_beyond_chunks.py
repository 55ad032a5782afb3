"""Chunks are passed over only if a failure with everything offloaded shows that they can't help."""

import pytest
import torch
from torch import nn

from tests.support import card
from tests.support.faults import fail_allocation
from tests.support.small import events_in, guard_for, network

pytestmark = [pytest.mark.usefixtures('tensors_on_device'), card.needs_cuda]


@pytest.mark.parametrize('place', ['loss', 'block', 'backward'])
def test_chunks_are_tried_unless_memory_ran_out_outside_their_blocks(tmp_path, place):
    class Fails(nn.Module):
        def forward(self, x):
            rows.add(len(x))
            fail_in('block')
            return x

    def fail_in(here):
        if here == place and sizes[-1] > 4:
            fail_allocation()

    def loss(x):
        sizes.append(len(x) if torch.is_grad_enabled() else 0)
        rows.clear()
        try:
            result = model(x).square().mean()
        finally:
            chunked.append(sizes[-1] == 8 and bool(rows - {8}))
        fail_in('loss')
        if result.requires_grad:
            result.register_hook(lambda _: fail_in('backward'))
        return result

    model, sizes, rows, chunked = network(Fails), [], set(), []
    guard_for(model, log_dir=tmp_path).step(loss, torch.randn(8, 9, 16))
    assert events_in(tmp_path, 'oom')[-1]['action'] == 'split'
    assert any(chunked) == (place != 'loss')
