"""However the ranks talk, a fault ends in a common rescue or in a prompt error on every rank."""

import pytest
import torch

from tests.support import random_models, talking


@pytest.mark.slow
def test_random_models_that_are_called_exact_are(on_ranks):
    first, second = on_ranks(2, random_models.on_each_rank, seeds=range(100, 112))
    assert first == second and sum(first) >= 4


def test_the_search_for_a_nan_leaves_no_hook_behind(on_ranks):
    for before, after in on_ranks(2, talking.syncs_after_a_search_for_a_nan):
        assert after == before


def test_a_bug_on_one_rank_is_not_taken_for_a_nan(on_ranks):
    (first, quote), (second, message) = on_ranks(2, talking.bug_beside_a_nan)
    assert (first, second) == ('TrainingStopped', 'RuntimeError') and message in quote


@pytest.mark.parametrize('static_graph', [False, True])
def test_a_fault_in_a_steps_second_round_of_gradients_is_retried_by_all(on_ranks, static_graph):
    on_ranks(2, talking.fails_in_a_second_round, static_graph=static_graph)


@pytest.mark.skipif(torch.__version__ < '2.3', reason='older torch calls these from Python')
@pytest.mark.only_on('cpu', 'cuda', reason='the simulated device has no functional collectives')
def test_a_fault_before_a_functional_collective_is_retried_by_all(on_ranks):
    on_ranks(2, talking.fails_before_a_functional_collective)


@pytest.mark.parametrize(
    ('kind', 'words'), [('send', 'partner waiting'), ('second_model', 'second Dis')]
)
def test_what_has_no_vote_is_refused_by_name(on_ranks, kind, words):
    assert all(words in message for message in on_ranks(2, talking.unguardable, kind=kind))


def test_join_is_refused_by_name(on_ranks):
    assert all('under join()' in message for message in on_ranks(2, talking.under_join))


@pytest.mark.parametrize(
    ('where', 'at'),
    [
        pytest.param('forward', 0, marks=pytest.mark.slow),
        ('forward', 6),
        pytest.param('backward', 6, marks=pytest.mark.slow),
    ],
)
def test_a_collective_that_one_rank_leaves_out_is_an_error_on_all(on_ranks, where, at):
    messages = on_ranks(2, talking.one_collective_fewer, where=where, at=at, expect=2)
    assert all('different collective calls' in message for message in messages)
