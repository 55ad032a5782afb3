import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmoom.leaks.trend import Trend

MIB = 2**20


def trend_of(curve, length, epoch=None):
    trend = Trend(['epoch'])
    for i in range(length):
        trend.add(curve(i), ['epoch'] if epoch and i % epoch == 0 else [])
    return trend


def confirmed(trend):
    growths = (floors.growth(floors.to_confirm, 3 * MIB) for floors in trend.series())
    return [growth for growth in growths if growth]


@given(rate=st.floats(0.1, 100), seed=st.integers(0, 1000))
def test_the_rate_is_found_under_batches_of_many_sizes(rate, seed):
    rng = random.Random(seed)
    batch = [0 if i % 10 == 3 else rng.uniform(0, 500) for i in range(80)]
    [growth] = confirmed(trend_of(lambda i: (rate * i + batch[i]) * MIB, 80))
    assert growth.rate == pytest.approx(rate * MIB, rel=0.1)


@pytest.mark.parametrize(
    'mebibytes',
    [
        pytest.param(lambda i: 500 * (i > 35), id='one step'),
        pytest.param(lambda i: 100 * (i > 25) + 100 * (i > 55), id='two steps'),
        pytest.param(lambda i: min(i, 55), id='a queue that fills'),
        pytest.param(lambda i: 300 * (1 - 0.97**i), id='warm-up that tails off'),
        pytest.param(lambda i: 5 * (i % 45), id='emptied now and then'),
        pytest.param(lambda i: i * (i % 7 == 0), id='a rising peak'),
        pytest.param(lambda i: random.Random(i).uniform(0, 100), id='noise'),
    ],
)
def test_it_never_confirms(mebibytes):
    trend = Trend()
    for i in range(1500):
        trend.add(mebibytes(i) * MIB)
        assert i % 10 != 9 or not confirmed(trend), i


def test_a_slow_leak_is_found_over_longer_blocks():
    assert not confirmed(trend_of(lambda i: i * 5000, 400))
    assert confirmed(trend_of(lambda i: i * 5000, 1300))[0].rate == pytest.approx(5000)


def test_one_big_step_does_not_inflate_the_rate():
    [growth] = confirmed(trend_of(lambda i: (i + 900 * (i > 35)) * MIB, 80))
    assert growth.rate == pytest.approx(MIB)


def test_a_leak_once_an_epoch_is_confirmed_in_five_and_put_down_to_them():
    trend = trend_of(lambda i: i // 700 * 20 * MIB, 3501, epoch=700)
    [growth] = confirmed(trend)
    assert trend.occasions_behind(growth) == {'epoch': 20 * MIB}


def test_a_steady_leak_is_not_put_down_to_epochs():
    trend = trend_of(lambda i: i * MIB, 80, epoch=5)
    assert trend.occasions_behind(confirmed(trend)[0]) == {}


def test_history_stays_small():
    assert len(pickle.dumps(trend_of(float, 100_000, epoch=7))) < 6000
