"""A call that was moved to the host computes as it would have under the device's autocast."""

import pytest
import torch
import torch.nn.functional as F

from mmoom import Guard
from mmoom.events.file import read_events
from mmoom.oom.rescues.host_precision import precision_of
from mmoom.utils.torch_private import has_cuda_autocast_rule
from tests.support import card, devices

HALVES = [torch.float16, torch.bfloat16]


def without_autocast(half, full):
    with torch.autocast('cuda', enabled=False):
        return half.float() @ full.T


def scripted(half, full):
    """TorchScript keeps the first autocast mode that it meets, so this is compiled anew."""
    return torch.jit.CompilationUnit('def call(a, b):\n  return a @ b.t()\n').call(half, full)


# Each takes outputs in half precision, and targets in float32.
CALLS = dict(
    product=lambda half, full: half @ full.T,
    einsum=lambda half, full: torch.einsum('ik,jk->ij', half, full),
    linear=lambda half, full: F.linear(half, weight=full),
    distances=lambda half, full: torch.cdist(half, full, p=1),
    softmax=lambda half, full: half.softmax(-1),
    power=lambda half, full: half**2 + half.square() + 1 / half,
    focal_cost=lambda half, full: -(half.sigmoid() + 1e-3).log() * (1 - half).pow(2),
    mask_cost=lambda half, full: F.binary_cross_entropy_with_logits(half, full, reduction='none'),
    cosine=lambda half, full: F.normalize(half) @ F.normalize(full).T,
    total=lambda half, full: half.sum(1),
    dot=lambda half, full: torch.dot(half[0], full[0]),
    dot_of_halves=lambda half, full: torch.dot(half[0], half[1]),
    in_place=lambda half, full: half.clone().pow_(2),
    doubles=lambda half, full: half.double() @ full.double().T,
    best=lambda half, full: half.clamp(min=0).topk(2).values,
    without_autocast=without_autocast,
    inner=torch.inner,
    sampled_masks=lambda half, full: F.grid_sample(
        half[None, None], full.view(1, 2, 4, 2), align_corners=False
    ),
    weighted_classes=lambda half, full: F.cross_entropy(half, full.argmax(1), weight=full[0]),
    softmin=lambda half, full: F.softmin(half, 1),
    scripted=scripted,
)


def arguments(dtype):
    half, full = torch.rand(2, 4, 4, generator=torch.Generator().manual_seed(0))
    return half.to(dtype), full


@card.needs_cuda
@pytest.mark.parametrize('dtype', HALVES)
@pytest.mark.parametrize('name', CALLS)
def test_the_host_gives_the_devices_result(name, dtype):
    with torch.autocast('cuda', dtype):
        expected = CALLS[name](*(one.cuda() for one in arguments(dtype))).cpu()
        given = arguments(dtype)
        with precision_of(devices.device()):
            result = CALLS[name](*given)
    exactly = dict(rtol=0, atol=0) if devices.name() == 'simulated' else {}
    torch.testing.assert_close(result, expected, **exactly)


@pytest.mark.parametrize('name', CALLS)
def test_every_torch_can_run_them_on_its_cpu(name, monkeypatch):
    """Before torch 2.2, the CPU has few kernels for float16."""
    half, full = arguments(torch.float16)
    expected = CALLS[name](half.float(), full)
    dtype = None if name == 'without_autocast' else torch.float16
    monkeypatch.setattr('mmoom.oom.rescues.host_precision.autocast_dtype', lambda _: dtype)
    with precision_of(torch.device('cuda')):
        result = CALLS[name](half, full)
    torch.testing.assert_close(result.to(expected.dtype), expected, rtol=1e-2, atol=1e-3)


def test_torch_tells_which_operators_autocast_has_a_rule_for():
    names = ['mm', 'softmax', 'sum', 'relu', 'pow_', 'no_such_operator']
    assert list(map(has_cuda_autocast_rule, names)) == [True] * 3 + [False] * 3


class Matcher:
    def assign(self, points, targets):
        return targets[(points @ targets.T).argmax(1)]


@pytest.mark.only_on('simulated', reason="a real card's segments are larger than this one")
@pytest.mark.parametrize('dtype', HALVES)
def test_a_crowded_image_under_autocast_trains_to_the_same_weights(dtype, tmp_path, monkeypatch):
    def train(folder):
        torch.manual_seed(0)
        model, matcher = torch.nn.Linear(8, 8).cuda(), Matcher()

        def compute_loss(inputs, targets):
            with torch.autocast('cuda', dtype):
                points = model(inputs[0])
                return F.mse_loss(points, matcher.assign(points.detach(), targets[0]))

        guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), log_dir=folder)
        for count in (4, 2000, 4):
            guard.step(
                compute_loss, torch.randn(1, 1024, 8).cuda(), torch.randn(1, count, 8).cuda()
            )
        return model.state_dict()

    monkeypatch.setattr('tests.support.simulated_cuda.memory.unit', 2**12)
    expected, _ = card.with_peak(lambda: train(tmp_path / 'free'))
    with card.of_size(torch.cuda.memory_reserved() + 2**21):
        weights = train(tmp_path / 'full')
    events = read_events(next((tmp_path / 'full').rglob('*.jsonl')))
    assert [event['action'] for event in events if event['kind'] == 'oom'] == ['cpu']
    card.assert_same_up_to_cudnn(weights, expected)
