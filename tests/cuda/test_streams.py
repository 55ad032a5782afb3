"""Offloading's copies: they overlap with kernels, race with none, and stay within the allowance."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from mmoom import Guard
from mmoom.memory.copy_stream import CopyStream
from mmoom.memory.link_speed import measure_speeds
from mmoom.oom.rescues.offload import Offloader
from tests.support import card, faults, syncs
from tests.support.runs import assert_same
from tests.support.small import events_in

pytestmark = card.needs_cuda
simulated = pytest.mark.only_on('simulated', reason="it reads or sets the device's clock")

ROWS, WIDTH, DEPTH = 1024, 32, 24
ACTIVATION = ROWS * WIDTH * 4  # bytes


def layers():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(DEPTH)]
    return nn.Sequential(*blocks).cuda()


def loss_of(model):
    return model(torch.linspace(-1, 1, ROWS * WIDTH, device='cuda').view(ROWS, WIDTH)).sum()


def gradients(model, context):
    model.zero_grad()
    with context:
        loss_of(model).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def offloaded(activations):
    model = layers()
    return gradients(model, Offloader(model).applied(activations * ACTIVATION))


@pytest.mark.parametrize('activations', [0, 1, 4, 40])
def test_copies_race_with_no_kernel_and_the_host_waits_for_none(slow_copies, activations):
    model, counts = layers(), []
    with syncs.counted(counts):
        found = gradients(model, Offloader(model).applied(activations * ACTIVATION))
    assert_same(found, gradients(layers(), nullcontext()))
    assert counts == [0]


@simulated
@pytest.mark.parametrize(
    ('method', 'without_wait', 'race'),
    [
        ('wait_for', lambda *_: None, 'memory is freed.* reads memory'),
        (
            'after_kernels',
            lambda self: torch.cuda.stream(self._copies),
            'copy_ reads.*copy_ writes',
        ),
    ],
)
def test_the_device_notices_a_missing_wait(monkeypatch, method, without_wait, race):
    monkeypatch.setattr(CopyStream, method, without_wait)
    with pytest.raises(AssertionError, match=race), card.slow_copies():
        offloaded(4)


def test_a_failed_pass_frees_no_memory_that_a_copy_still_uses(slow_copies):
    model = layers()
    model[-2].register_forward_hook(lambda *_: faults.fail_allocation())
    offloader = Offloader(model)
    with pytest.raises(RuntimeError, match='out of memory'):
        gradients(model, offloader.applied(4 * ACTIVATION))
    card.clear()
    assert offloader.moved and offloader.on_device == 0


def test_a_host_that_fills_up_within_a_tensor_leaves_no_copy_running(slow_copies, monkeypatch):
    rooms = iter([2 * ACTIVATION])
    monkeypatch.setattr('mmoom.oom.rescues.offload.room_to_pin', lambda: next(rooms, 0))
    model = layers()
    offloader = Offloader(model)
    with offloader.applied(0):
        model(torch.ones(ROWS * 3 // 2, WIDTH, device='cuda')).sum().backward()
    assert not offloader.moved and offloader.host_room() == ACTIVATION


def test_what_a_model_saves_on_a_stream_of_its_own_stays(slow_copies):
    model, own = layers(), torch.cuda.Stream()
    offloader = Offloader(model)
    own.wait_stream(torch.cuda.current_stream())
    with offloader.applied(0), torch.cuda.stream(own):
        loss_of(model)
    torch.cuda.synchronize()
    assert not offloader.moved


@simulated
def test_kernels_hardly_wait_for_a_link_that_can_keep_up(slow_copies, monkeypatch):
    monkeypatch.setattr(slow_copies, 'link_speed', slow_copies.device_speed)
    model = layers()
    offloader = Offloader(model)
    gradients(model, offloader.applied(4 * ACTIVATION))  # the pool grows
    slow_copies.copying = slow_copies.stalled = 0
    gradients(model, offloader.applied(4 * ACTIVATION))
    assert offloader.moved >= (2 * DEPTH - 5) * ACTIVATION
    assert slow_copies.stalled < 0.05 * slow_copies.copying


@pytest.mark.parametrize('activations', [0, 8])
def test_bytes_in_flight_count_against_the_allowance(slow_copies, activations):
    model = layers()
    gradients(model, nullcontext())  # libraries allocate on first use
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients(model, Offloader(model).applied(activations * ACTIVATION))
    in_use = 5  # the batch, and a layer's input, output and their gradients
    assert torch.cuda.max_memory_allocated() - before <= (activations + in_use) * ACTIVATION


def test_an_activation_in_place_finds_the_earlier_tensors_gone(slow_copies):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU(inplace=True))
    offloader, moved = Offloader(model.cuda()), []
    silu = model[2].forward
    model[2].forward = lambda rows: (moved.append(offloader.moved), silu(rows))[1]
    gradients(model, offloader.applied(0))
    assert moved[0] >= ACTIVATION  # the norm's input


@simulated
def test_the_link_is_measured_within_the_given_room(slow_copies, monkeypatch):
    monkeypatch.setattr(slow_copies, 'link_speed', 6e9)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    speeds = measure_speeds(torch.device('cuda'), room=2**18)
    assert speeds == pytest.approx((3e9, slow_copies.device_speed / 2))
    assert torch.cuda.max_memory_allocated() - before <= 2**18 + card.mib(1)  # a block's rest


@simulated
@pytest.mark.parametrize(('speed', 'action'), [(12e9, 'recompute'), (900e9, 'offload')])
def test_the_links_speed_decides_the_plan(slow_copies, monkeypatch, tmp_path, speed, action):
    monkeypatch.setattr(slow_copies, 'link_speed', speed)
    _, peak = card.with_peak(lambda: gradients(layers(), nullcontext()))
    model = layers()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), log_dir=tmp_path)
    with card.of_size(0.7 * peak):
        guard.step(lambda rows: model(rows).sum(), torch.ones(ROWS, WIDTH).cuda())
    assert [event['action'] for event in events_in(tmp_path, 'oom')] == [action]


@simulated
def test_pinned_memory_holds_garbage_until_the_host_has_waited(slow_copies):
    on_host = torch.ones(4, device='cuda').to('cpu', non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    assert on_host.isnan().all()
    copied.synchronize()
    assert on_host.tolist() == [1] * 4


@simulated
def test_after_record_stream_a_full_allocator_waits_and_flushes(slow_copies):
    def allocate():
        return torch.empty(card.mib(40), dtype=torch.uint8, device='cuda')

    side, before = torch.cuda.Stream(), card.flushes()
    with card.of_size(torch.cuda.memory_reserved() + card.mib(60)):
        data = allocate()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            data.to('cpu', non_blocking=True)
        data.record_stream(side)
        del data
        allocate()
    assert card.flushes() == before + 1
