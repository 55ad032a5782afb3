"""Offloading by itself, on any device. tests/cuda has its streams, and its use as a rescue."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn

from mmoom.oom.rescues.offload import Offloader
from mmoom.oom.rescues.recompute import Recomputer
from tests.support import devices, faults
from tests.support.runs import assert_same

pytestmark = pytest.mark.usefixtures('slow_copies')

ACTIVATION = 4 * 8 * 32 * 32 * 4  # bytes


def convolutions():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(inplace=True)) for _ in range(6)]
    model = nn.Sequential(*layers).to(devices.device(), memory_format=torch.channels_last)
    return model, torch.randn(4, 8, 32, 32).to(devices.device())


def gradients(model, images, *contexts):
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        output = model(images)
        (output[0] if isinstance(output, tuple) else output).square().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(('allowance', 'least', 'most'), [(0, 5, 7), (4, 2, 4), (8, 0, 0)])
def test_only_what_is_over_the_allowance_moves_and_each_storage_once(allowance, least, most):
    model, images = convolutions()
    offloader = Offloader(model)
    found = gradients(model, images, offloader.applied(allowance * ACTIVATION))
    assert_same(found, gradients(*convolutions()))
    assert least <= offloader.moved / ACTIVATION <= most and offloader.on_device == 0


def test_the_inputs_of_recomputed_blocks_are_offloaded_too():
    model, images = convolutions()
    offloader = Offloader(model)
    recomputing = Recomputer(model, offloader.save).applied(dict.fromkeys('012345', 1))
    found = gradients(model, images, offloader.applied(0), recomputing)
    assert_same(found, gradients(*convolutions()))
    assert offloader.moved >= 3 * ACTIVATION


@pytest.mark.only_on('cpu', reason='only there does a GRU write to views of what it has saved')
def test_views_that_are_written_to_after_another_was_saved_stay_right():
    def make():
        torch.manual_seed(0)
        return nn.GRU(16, 64), torch.randn(3, 32, 16)

    model, rows = make()
    assert_same(gradients(model, rows, Offloader(model).applied(0)), gradients(*make()))


def test_a_change_in_place_to_a_saved_tensor_is_still_caught():
    model, images = convolutions()
    with Offloader(model).applied(0):
        hidden = model[0](images)
        loss = model[1:](hidden).sum()
        hidden.detach().mul_(2)
        with pytest.raises(RuntimeError, match='modified by an inplace operation'):
            loss.backward()


def test_no_more_moves_than_the_host_has_room_for(monkeypatch):
    rooms = iter([2 * ACTIVATION, ACTIVATION, 0])
    monkeypatch.setattr('mmoom.oom.rescues.offload.room_to_pin', lambda: next(rooms))
    model, images = convolutions()
    offloader = Offloader(model)
    assert_same(gradients(model, images, offloader.applied(0)), gradients(*convolutions()))
    assert offloader.moved == 2 * ACTIVATION


@pytest.mark.parametrize('allowance', [0, 3])
def test_graphs_that_are_kept_abandoned_or_used_out_of_order_stay_right(allowance):
    def run(make_context):
        model, images = convolutions()
        with make_context(model):
            first, second, _unused = (model(images * scale).square().mean() for scale in (1, 2, 3))
            model(images * 4)
            first.backward(retain_graph=True)
            second.backward()
        first.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    found = run(lambda model: Offloader(model).applied(allowance * ACTIVATION))
    assert_same(found, run(lambda _: ExitStack()))


@pytest.mark.parametrize('model', ['rtmdet', 'detr'])
def test_detectors_take_identical_steps(train, model):
    forced = faults.Offloading()
    assert_same(
        train(model, [forced], iters=2, size=64).weights, train(model, iters=2, size=64).weights
    )
    assert forced.moved
