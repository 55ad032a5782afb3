"""A loss that compares samples is never split. Other losses are, as before."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmoom import TrainingStopped
from tests.support.faults import fail_allocation
from tests.support.small import events_in, guard_for

pytestmark = pytest.mark.usefixtures('tensors_on_device')


def info_nce(a, b, labels):
    return F.cross_entropy(F.normalize(a) @ F.normalize(b).T * 5, torch.arange(len(a)))


def hardest_triplet(a, b, labels):
    distances, is_alike = torch.cdist(a, b), labels[:, None] == labels
    nearest = distances.masked_fill(is_alike, 1e4).amin(1)
    return F.relu((distances * is_alike).amax(1) - nearest + 1).mean()


def ranking_in_a_loop(a, b, labels):
    pairs = [F.softplus(a[i, 0] - a[j, 0]) for i in range(len(a)) for j in range(i)]
    return sum(pairs, a.sum() * 0) / max(len(pairs), 1)


def sigmoid_pairs(a, b, labels):
    return -F.logsigmoid((2 * torch.eye(len(a)) - 1) * (a @ b.T)).sum() / len(a)


def mined_triplet(a, b, labels):
    with torch.no_grad():
        other = torch.cdist(a, b).masked_fill(labels[:, None] == labels, 1e4).argmin(1)
    return F.relu((a - b).norm(dim=1) - (a - b[other]).norm(dim=1) + 1).mean()


def barlow_twins(a, b, labels):
    return (a.T @ b / len(a) - torch.eye(4)).square().sum()


def correlation(a, b, labels):
    return 1 - F.cosine_similarity(a[:, 0] - a[:, 0].mean(), b[:, 0] - b[:, 0].mean(), 0)


def cox(a, b, labels):
    return plain(a, b, labels) + (a[:, 0].logcumsumexp(0) - a[:, 0]).mean()


def by_quality(a, b, labels):
    """As GFL weighs each box by its detached score, and divides by the sum of those."""
    quality = a.detach().sigmoid().amax(1)
    return (F.cross_entropy(a, labels, reduction='none') * (quality / quality.sum())).sum()


def plain(a, b, labels):
    return F.cross_entropy(a, labels)


def by_positives(a, b, labels):
    return (F.cross_entropy(a, labels, reduction='none') * (1 + labels)).sum() / (1 + labels).sum()


def matched_in_one_table(a, b, labels):
    """As some DETRs do, it builds the costs of all images at once, and uses each image's own."""
    costs = torch.cdist(a.reshape(-1, 1), b.reshape(-1, 1)).detach().cpu().numpy()
    choice = torch.tensor(costs.diagonal().reshape(a.shape))
    return by_positives(a, b, labels) + a.gather(1, choice.argmin(1, keepdim=True)).square().mean()


def with_one_helper(a, b, labels):
    """As in CenterNet, the helper first gets a sum over the batch, and then a value of each box."""

    def halved(values):
        return values * 0.5

    first = halved(F.cross_entropy(a, labels, reduction='none').sum())
    return (first + halved((a - b).square()).sum()) / (1 + labels).sum()


COMPARING = {
    'contrastive': info_nce,
    'a little contrastive in one term': lambda *args: plain(*args) + 0.05 * info_nce(*args),
    'triplet': hardest_triplet,
    'ranking': ranking_in_a_loop,
    'sigmoid': sigmoid_pairs,
    'mined triplet': mined_triplet,
    'Barlow Twins': barlow_twins,
    'correlation': correlation,
    'Cox in one term': cox,
    'variance': lambda a, b, labels: dict(loss=plain(a, b, labels), loss_std=-a.std(0).mean()),
}
ORDINARY = {
    'mean': plain,
    'sum': lambda a, b, labels: F.cross_entropy(a, labels, reduction='sum'),
    'a mean and a sum': lambda a, b, labels: plain(a, b, labels) + (a - b).square().sum(),
    'normalised by a count': by_positives,
    'dice over the batch': lambda a, b, labels: 1 - (a * b).abs().sum() / (a * a + b * b).sum(),
    'weighted by quality': by_quality,
    'one helper for two terms': with_one_helper,
    'matched in one table': matched_in_one_table,
}


def step(criterion, folder, room, norm=nn.Identity):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), norm(16), nn.Dropout(), nn.Tanh(), nn.Linear(16, 4))

    def loss(a, b, labels):
        if len(a) > room and torch.is_grad_enabled():
            fail_allocation()
        return criterion(model(a), model(b), labels)

    guard_for(model, log_dir=folder).step(loss, *torch.randn(2, 16, 8), torch.arange(4).repeat(4))


@pytest.mark.parametrize('name', COMPARING)
@pytest.mark.parametrize(('room', 'norm'), [(8, nn.Identity), (1, nn.BatchNorm1d)])
def test_a_loss_that_compares_samples_stops_the_run_and_says_why(tmp_path, name, room, norm):
    with pytest.raises(TrainingStopped, match='the loss compares its samples'):
        step(COMPARING[name], tmp_path, room, norm)


@pytest.mark.parametrize('name', ORDINARY)
def test_other_losses_are_split(tmp_path, name):
    step(ORDINARY[name], tmp_path, 4, nn.BatchNorm1d)
    assert events_in(tmp_path, 'oom')[-1]['plan']['parts'] == 4
