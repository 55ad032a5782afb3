"""Legal models and batches that a guard could mistake for something else."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmoom import Guard
from mmoom.memory.tensor_meter import TensorMeter
from tests.support import faults
from tests.support.plain import batches, limited_to, make_model
from tests.support.runs import assert_same

pytestmark = pytest.mark.usefixtures('tensors_on_device')
NEEDS_SPARSE = pytest.mark.only_on(
    'cpu', 'cuda', reason='the simulated device has no sparse tensors'
)


def guard_for(model, **options):
    return Guard(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)


def require_at_most(most, rows):
    if len(rows) > most and torch.is_grad_enabled():
        faults.fail_allocation()


def test_a_loaders_list_of_images_and_labels_is_split_by_sample():
    def run(most):
        model = make_model(frozen=True)

        def compute_loss(batch):
            images, labels = batch
            require_at_most(most, images)
            return F.cross_entropy(model(images), labels)

        guard_for(model).step(compute_loss, list(batches(1)[0]))
        return model.state_dict()

    assert_same(run(3), run(8), atol=1e-6)


def test_a_block_with_its_own_generator_is_not_recomputed():
    class OwnDropout(nn.Module):
        generator = torch.Generator()

        def forward(self, x):
            draws = torch.rand(x.shape, generator=self.generator, device='cpu').to(x.device)
            return (x * (draws > 0.5)).tanh().exp()

    def run(**options):
        model = make_model()
        model[0].append(OwnDropout())

        def compute_loss(images, labels):
            OwnDropout.generator.manual_seed(0)
            return F.cross_entropy(model(images), labels)

        guard, batch = guard_for(model, **options), batches(1, size=32)[0]
        with TensorMeter() as meter:
            guard.step(compute_loss, *batch)
        return model.state_dict(), meter.peak

    expected, peak = run()
    with limited_to(peak * 0.8) as option:
        assert_same(run(exact_only=True, **option)[0], expected)


def test_a_large_batch_of_rows_gets_bit_exact_plans():
    def run(**options):
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU())
            for _ in range(6)
        ]
        model, rows = nn.Sequential(*blocks), torch.randn(2048, 32)
        guard = guard_for(model, **options)
        with TensorMeter() as meter:
            guard.step(lambda rows: model(rows).square().mean(), rows)
        return model.state_dict(), meter.peak

    expected, peak = run()
    with limited_to(peak * 0.7) as option:
        assert_same(run(exact_only=True, **option)[0], expected)


@NEEDS_SPARSE
def test_lazy_modules_sparse_arguments_and_masks_built_on_first_use_train():
    model = nn.Sequential(nn.LazyLinear(4))
    model.register_buffer('mask', torch.empty(0))

    def compute_loss(rows, adjacency):
        if not model.mask.numel():
            model.mask = torch.full((4, 4), -math.inf).triu(1)
        return (adjacency @ model(rows) + model.mask).softmax(1).square().sum()

    guard = guard_for(model)
    for _ in range(3):
        assert guard.step(compute_loss, torch.randn(4, 3), torch.eye(4).to_sparse()) > 0
        assert not guard.skipped


@pytest.mark.parametrize('norm', ['lazy', 'added', 'nested', 'registered', 'appended'])
def test_buffers_that_appear_during_the_run_are_rolled_back(norm):
    model = nn.Sequential(nn.Linear(3, 4), nn.LazyBatchNorm1d() if norm == 'lazy' else nn.Tanh())
    guard = guard_for(model)
    guard.step(lambda rows: model(rows).square().mean(), torch.randn(4, 3))
    if norm == 'added':
        model[1] = nn.BatchNorm1d(4)
    elif norm == 'appended':
        del model[2:]
        model.append(nn.BatchNorm1d(4))
    elif norm == 'nested':
        model[1].norm = nn.BatchNorm1d(4)
        model[1].forward = model[1].norm.forward
    elif norm == 'registered':
        model[1].register_buffer('mean', torch.zeros(()))
        model[1].register_forward_hook(lambda tanh, _, out: out + tanh.mean.add_(out.data.mean()))
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    guard.step(lambda rows: model(rows).square().mean(), torch.full((4, 3), math.nan))
    assert guard.skipped
    assert_same(dict(model.named_buffers()), before)


class Positions(nn.Module):
    """As rotary embeddings do, it builds its table again for a longer input."""

    def __init__(self):
        super().__init__()
        self.length = 2
        self.register_buffer('table', torch.arange(2.0))

    def forward(self, rows):
        if len(rows) > self.length:
            self.length, self.table = len(rows), torch.arange(len(rows)).float()
        return rows + self.table[: len(rows), None]


class SetUpOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.cache = 0, {}

    def forward(self, rows):
        if not self.cache:
            self.cache['ready'], self.scale = True, 2
        return rows * self.scale


class FirstMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer('mean', None)
        self.register_buffer('links', torch.eye(2).to_sparse_csr(), persistent=False)

    def forward(self, rows):
        if self.mean is None:
            self.mean = rows.detach().mean(0)
        return rows - self.mean


@pytest.mark.parametrize(
    'layer',
    [
        pytest.param(FirstMean, marks=NEEDS_SPARSE),
        Positions,
        SetUpOnce,
        nn.LazyBatchNorm1d,
        lambda: torch.jit.script(nn.BatchNorm1d(4)),
    ],
    ids=['filled_on_first_use', 'rebuilt', 'set_up_once', 'lazy', 'scripted'],
)
def test_a_nan_in_the_first_batch_leaves_no_trace_in_unusual_layers(layer):
    def weights_after(*batches):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), layer())
        guard = guard_for(model)
        for rows in batches:
            guard.step(lambda rows: model(rows).cos().mean(), rows)
        return model.state_dict()

    good = torch.randn(4, 3)
    assert_same(weights_after(good * math.nan, good, good), weights_after(good, good))
