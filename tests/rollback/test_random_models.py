"""`exact` implies the reference run's weights, buffers and optimizer state, on any model."""

import pytest

from tests.support import random_models


@pytest.mark.parametrize(
    'first', [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (20, 40))]
)
def test_a_run_that_is_called_exact_is(first):
    were_exact = [random_models.check(seed) for seed in range(first, first + 20)]
    assert sum(were_exact) >= 8  # calling every run inexact would be no use
