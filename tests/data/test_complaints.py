"""Under Guard, a framework's complaint about one sample costs only that sample."""

import pytest
import torch
import torch.nn.functional as F

from mmoom import TrainingStopped
from tests.support.runs import assert_same
from tests.support.small import events_in, guard_for, network

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
GOOD, BAD = torch.tensor([0, 1, 2, 0]), torch.tensor([0, 1, 5, 0])
FILES = ['a.jpg', 'b.jpg', 'c.jpg', 'd.jpg']


def like_torchvision(scores, labels):
    torch._assert(
        bool((labels < 3).all()),
        'All bounding boxes should have positive height and width. Found invalid box',
    )
    return F.cross_entropy(scores, labels)


def one_hot(scores, labels):
    return (scores - F.one_hot(labels, 3)).square().mean()


def trained(criterion, *batches, **options):
    model = network()
    guard = guard_for(model, **options)
    for batch in batches:
        guard.step(lambda x, y, *_: criterion(model(x), y), *batch)
    return model.state_dict()


@pytest.mark.parametrize('criterion', [F.cross_entropy, one_hot, like_torchvision])
def test_the_rest_of_the_batch_trains_and_the_sample_is_named(tmp_path, criterion):
    weights = trained(criterion, (X, BAD, FILES), (X, GOOD), log_dir=tmp_path)
    assert_same(weights, trained(criterion, (X[[0, 1, 3]], BAD[[0, 1, 3]]), (X, GOOD)))
    (event,) = events_in(tmp_path, 'data')
    assert [sample['file'] for sample in event['samples']] == ['c.jpg']


def test_a_small_batch_whose_samples_are_all_bad_is_skipped():
    good, bad = (X[:2], GOOD[:2]), (X[:2], GOOD[:2] + 5)
    assert_same(trained(F.cross_entropy, good, bad, good), trained(F.cross_entropy, good, good))


def test_batches_of_one_are_skipped_until_the_limit():
    good, bad = (X[:1], GOOD[:1]), (X[:1], BAD[2:3])
    assert_same(trained(F.cross_entropy, good, bad, good), trained(F.cross_entropy, good, good))
    with pytest.raises(TrainingStopped, match=r'2 batches in a row.*Target 5 is out of bounds'):
        trained(F.cross_entropy, good, bad, bad, max_consecutive=2)


@pytest.mark.parametrize('earlier', [[], [(X, GOOD)]])
def test_a_complaint_about_every_sample_is_the_users_own(earlier):
    with pytest.raises(IndexError, match='Target 3 is out of bounds'):
        trained(F.cross_entropy, *earlier, (X, GOOD + 3))


def test_a_complaint_about_a_batch_that_cannot_be_split_is_the_users_own():
    with pytest.raises(IndexError, match='Target 5 is out of bounds'):
        trained(F.cross_entropy, (X, GOOD), (X, BAD, torch.ones(7)))


def test_a_complaint_that_no_sample_causes_alone_is_the_users_own():
    def by_place(scores, labels):
        return F.cross_entropy(scores, torch.arange(len(scores)))

    with pytest.raises(IndexError, match='Target 3 is out of bounds'):
        trained(by_place, (X[:2], GOOD[:2]), (X, GOOD))


def test_any_other_error_on_one_sample_is_the_users_own():
    def looked_up(scores, labels):
        return scores.mean() * sum([1, 1, 1][label] for label in labels.tolist())

    with pytest.raises(IndexError, match='list index'):
        trained(looked_up, (X, GOOD), (X, BAD))
