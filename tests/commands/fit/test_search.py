from hypothesis import given
from hypothesis import strategies as st

from mmoom.commands.fit.measure import largest_fitting


@given(st.integers(0, 5000), st.integers(1, 300), st.floats(0.5, 2), st.integers(1, 3000))
def test_the_answer_fits_and_is_within_three_percent(resting, per_sample, power, most):
    limit, tried = 10_000, []

    def peak(size):
        return int(resting + per_sample * size**power)

    def peak_of(size):
        assert size <= 4 * max((n for n in tried if peak(n) <= limit), default=1)
        tried.append(size)
        return peak(size) if peak(size) <= limit else None

    answer = largest_fitting(peak_of, limit, most)
    best = max(size for size in range(1, most + 1) if peak(size) <= limit)
    assert answer in tried and 0.97 * best <= answer <= best
    assert len(tried) == len(set(tried)) <= 16


def test_the_answer_is_zero_where_nothing_fits():
    assert largest_fitting(lambda size: None, 100, 8) == 0
