import json
import math
import random

import pytest

from mmoom.divergence.history import History, Reading


def after(readings):
    history = History()
    for reading in readings:
        history.add(reading)
    return history


def step(cls=1.0, box=0.5, gradient=10.0):
    return Reading(cls + box, gradient, dict(loss_cls=cls, loss_box=box))


def test_a_spike_has_its_term_and_its_distance_from_normal():
    [spike] = after([step()] * 20).spikes_in(step(box=1499.0))
    assert (spike.measure, spike.name, spike.ratio) == ('loss', 'loss_box', 1000)


def test_a_gradient_can_be_a_spike_with_a_normal_loss():
    history = after([step()] * 20)
    assert [spike.measure for spike in history.spikes_in(step(gradient=1100))] == ['gradient']
    assert not history.spikes_in(step(gradient=900))


def test_a_smaller_rise_is_a_spike_if_the_inputs_are_far_too_large():
    history = after([step()] * 3)
    assert history.spikes_in(step(gradient=60), lambda: True)
    assert not history.spikes_in(step(gradient=60), lambda: False)
    assert not history.spikes_in(step(gradient=40), pytest.fail)


def test_skewed_noise_raises_no_alarm():
    rng, history = random.Random(0), History()
    for _ in range(20_000):
        reading = step(*(rng.lognormvariate(0, 1) for _ in range(3)))
        assert not history.spikes_in(reading)
        history.add(reading)


def test_a_hard_sample_for_a_model_that_has_converged_is_no_spike():
    history = after([step(5, 5, 50), *[step(1e-5, 1e-5, 1e-4)] * 60])
    assert not history.spikes_in(step(5, 5, 100))
    assert history.spikes_in(step(50, 5, 100))


@pytest.mark.parametrize('scale', [1e-8, 1, 1e8])
def test_a_spike_is_one_on_any_scale(scale):
    history = after([step(scale, scale, scale)] * 20)
    assert history.spikes_in(step(500 * scale, scale, scale))
    assert not history.spikes_in(step(50 * scale, scale, scale))


def test_a_spike_that_trained_is_no_suspect_while_it_is_recent():
    history = after([*[step()] * 20, step(1e4)])
    assert not history.spikes_in(step(1e4))
    assert after([*[step()] * 20, step(1e4), *[step()] * 50]).spikes_in(step(1e4))


def test_a_rare_kind_of_step_is_compared_with_its_own_kind():
    history = after([*[step(1e4, 0)] * 10, *[step()] * 60])
    assert not history.spikes_in(step(9e4, 0))
    assert history.spikes_in(step(9e4))


def test_the_first_step_is_no_spike():
    assert not History().spikes_in(step(cls=1e9))


@pytest.mark.parametrize('value', [math.inf, math.nan, -1e9])
def test_a_loss_that_is_non_finite_or_low_is_no_spike(value):
    assert not after([step()] * 20).spikes_in(step(cls=value))


def test_it_is_stored_as_plain_data():
    history = after([step(1 + n, n % 2) for n in range(60)])
    again = History.from_state(json.loads(json.dumps(history.state_dict())))
    assert again.state_dict() == history.state_dict()
    assert again.spikes_in(step(1e5)) == history.spikes_in(step(1e5)) != []
