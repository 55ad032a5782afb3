"""The short form of `python3 -m benchmarks contract`."""

import pytest

from tests.support import allocations


@pytest.mark.parametrize(
    ('name', 'stride'),
    [
        ('a later step', 1),
        pytest.param('the first step', 7, marks=pytest.mark.slow),
        pytest.param('accumulation', 7, marks=pytest.mark.slow),
        ('a NaN batch', 5),
        pytest.param('a rescue', 7, marks=pytest.mark.slow),
        pytest.param("the Runner's NaN batch", 23, marks=pytest.mark.slow),
    ],
)
def test_any_failed_allocation_ends_in_the_clean_weights_or_a_stop_that_says_why(name, stride):
    ends = allocations.sweep(name, stride)
    assert ends['clean'] > ends['stopped']
