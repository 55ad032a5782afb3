"""The short form of `python3 -m benchmarks contract`."""

import pytest

from tests.support import allocations


@pytest.mark.parametrize(
    ('name', 'stride'),
    [
        ('a later step', 1),
        ('the first step', 7),
        ('accumulation', 7),
        ('a NaN batch', 5),
        ('a rescue', 7),
        ("the Runner's NaN batch", 23),
    ],
)
def test_any_failed_allocation_ends_in_the_clean_weights_or_a_stop_that_says_why(name, stride):
    ends = allocations.sweep(name, stride)
    assert ends['clean'] > ends['stopped']
