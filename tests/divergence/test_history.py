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


def test_a_loss_that_starts_near_zero_may_rise_to_its_usual_size():
    assert not after([step(1e-6, 1e-6, 1e-5)] * 30).spikes_in(step(2, 1, 3))


def test_the_first_image_with_boxes_after_many_empty_ones_is_no_spike():
    history = after([step(0.01, 0, 0.01)] * 40)
    assert not history.spikes_in(step(10, 5, 80))
    assert history.spikes_in(step(10, 0, 80))


@pytest.mark.parametrize(('steps', 'factor', 'is_spike'), [(0, 1e9, 0), (2, 1e3, 0), (2, 1e5, 1)])
def test_at_the_start_only_an_extreme_step_is_a_spike(steps, factor, is_spike):
    assert bool(after([step()] * steps).spikes_in(step(cls=factor))) == is_spike


@pytest.mark.parametrize('value', [math.inf, math.nan, -1e9])
def test_a_loss_that_is_non_finite_or_low_is_no_spike(value):
    assert not after([step()] * 20).spikes_in(step(cls=value))


def test_it_is_stored_as_plain_data():
    history = after([step(1 + n, n % 2) for n in range(60)])
    again = History.from_state(json.loads(json.dumps(history.state_dict())))
    assert again.state_dict() == history.state_dict()
    assert again.spikes_in(step(1e5)) == history.spikes_in(step(1e5)) != []
