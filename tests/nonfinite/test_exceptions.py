"""An exception is swallowed only where non-finite values are shown to have caused it."""

import math

import pytest
import torch

from tests.support.small import guard_for, network

pytestmark = pytest.mark.usefixtures('tensors_on_device')


def wrong_shape(scores):
    return scores.masked_fill(torch.zeros(2, 2, dtype=torch.bool), float('-inf'))


def wrong_option(scores):
    raise ValueError('unknown norm type inf: it must be finite and positive')


def wrong_count(scores):
    assert len(scores) > 100


def forgets_its_filter(scores):
    return scores[scores.isfinite()].view(8, 3)


@pytest.mark.parametrize('value', [-math.inf, math.nan])
@pytest.mark.parametrize('bug', [wrong_shape, wrong_option, wrong_count, forgets_its_filter])
def test_a_bug_beside_non_finite_values_reaches_the_user(bug, value):
    model, raised = network(), []

    def compute_loss(rows):
        mask = torch.full((8, 3), value).triu(1)
        try:
            bug(model(rows) + mask)
        except Exception as error:
            raised.append(error)
            raise

    with pytest.raises((RuntimeError, ValueError, AssertionError)) as caught:
        guard_for(model).step(compute_loss, torch.randn(8, 16))
    assert caught.value is raised[0]


def test_a_check_that_a_mask_always_fails_reaches_the_user():
    model = network()

    def compute_loss(rows):
        scores = model(rows) + torch.full((8, 3), -math.inf).triu(1)
        assert scores.isfinite().all()

    with pytest.raises(AssertionError):
        guard_for(model).step(compute_loss, torch.randn(8, 16))


def test_an_error_that_comes_once_beside_a_mask_reaches_the_user():
    model, errors = network(), [RuntimeError('the lookup service gave a nan')]

    def compute_loss(rows):
        mask = torch.full((8, 3), -math.inf).triu(1)
        if errors:
            raise errors.pop()
        return (model(rows) + mask).softmax(1).square().sum()

    with pytest.raises(RuntimeError, match='lookup service'):
        guard_for(model).step(compute_loss, torch.randn(8, 16))


def checks_range(scores):
    assert (scores.sigmoid() >= 0).all()


def makes_an_integer(scores):
    int(float(scores.detach().sum()))


def builds_a_distribution(scores):
    torch.distributions.Normal(scores, scores.exp(), validate_args=True)


@pytest.mark.parametrize('check', [checks_range, makes_an_integer, builds_a_distribution])
def test_an_error_that_goes_away_with_the_nan_is_a_skip(check):
    model, rows = network(), torch.randn(8, 16)
    rows[2, 0] = math.nan

    def compute_loss(rows):
        scores = model(rows) + torch.full((8, 3), -math.inf).triu(9)
        check(scores)
        return scores.square().mean()

    guard = guard_for(model)
    guard.step(compute_loss, rows)
    assert guard.skipped and rows[2, 0].isnan()
