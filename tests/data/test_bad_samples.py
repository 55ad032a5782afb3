"""A bad sample costs only itself, is named once, and stops the run only as a share of all."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmoom import TrainingStopped
from mmoom.data.left_out import SampleLimit
from mmoom.step.group_testing import GroupTest, Result
from tests.support import faults
from tests.support.bad_data import Without, poisoned_by
from tests.support.data import file_name
from tests.support.runs import Call, assert_same
from tests.support.small import guard_for, network

HOOK = dict(type='NaNSkipHook')
PLAIN = dict(size=8, changes=dict(depth=1, dropout=0.0))


def named(run):
    events = [*run.events('non_finite', 'skip'), *run.events('data', 'leave_out')]
    return [sample['file'] for event in events for sample in event['samples'] if sample['flaws']]


@pytest.mark.parametrize('where', ['loss', 'gradients'])
def test_after_three_skips_samples_that_look_sound_are_found_and_named_once(train, where):
    bad, settings = {1, 9, 20, 27, 30, 38}, dict(PLAIN, iters=5, epochs=3, batch=8)
    run = train('toy', [HOOK, poisoned_by(bad, where)], **settings)
    assert_same(
        run.weights, train('toy', [Without(*bad), faults.Omit(range(3))], **settings).weights
    )
    left_out = [s['file'] for event in run.events('data', 'leave_out') for s in event['samples']]
    assert sorted(left_out) == [f'data/{file_name(index)}' for index in sorted(bad)]
    assert set(named(run)) == set(left_out)
    assert run.runner.message_hub.get_scalar('train/bad_samples').current() == 3 + 2 * 6


def test_a_sample_that_failed_before_trains_when_it_no_longer_does(train):
    bad, settings = {1, 5, 9, 13}, dict(PLAIN, iters=4, epochs=2, batch=4)

    def mend(runner):
        if runner.epoch:
            bad.intersection_update({12})
            bad.add(12)

    class FirstEpochWithout(Without):
        def before_train_epoch(self, runner):
            self.ids = [12] if runner.epoch else [13]

    run = train('toy', [HOOK, poisoned_by(bad), Call(before_train_epoch=mend)], **settings)
    reference = train('toy', [FirstEpochWithout(), faults.Omit(range(3))], **settings)
    assert_same(run.weights, reference.weights)


def test_a_fault_that_passes_blames_no_sample(train):
    once = faults.Inject('head', range(1, 12, 2), faults.to_nan, times=1)
    run = train('toy', [HOOK, once], iters=12, batch=4, **PLAIN)
    assert len(run.events('non_finite', 'skip')) == 6 and not named(run)


def test_a_model_that_takes_only_full_batches_gets_a_sound_sample_twice(train):
    sizes = []

    def insist(output):
        assert len(output) == 4, 'the queue needs full batches'
        sizes.append(len(output))

    hooks = [HOOK, poisoned_by({1, 5, 9, 13}), faults.Inject('head', range(5), insist)]
    run = train('toy', hooks, iters=5, batch=4, **PLAIN)
    assert named(run)[-1] == f'data/{file_name(13)}'
    assert len(run.runner.message_hub.get_scalar('train/loss').data[0]) == 2


def test_a_tenth_of_all_samples_stops_the_run_unless_max_share_allows_it(train):
    settings = dict(
        PLAIN, iters=25, batch=20, dataset=dict(faults=dict.fromkeys(range(0, 500, 10), 'nan'))
    )
    with pytest.raises(TrainingStopped, match=r'40 of the last 460 samples were bad.*max_share'):
        train('toy', [HOOK], **settings)
    assert train('toy', [dict(HOOK, max_share=0.5)], **settings).runner.iter == 25


def test_flawed_samples_count_as_bad_in_batches_of_one_too(train):
    dataset = dict(faults=dict.fromkeys(range(1, 99, 3), 'nan'))
    with pytest.raises(TrainingStopped, match=r'20 of the last 68 samples were bad.*NaN pixel'):
        train('toy', [HOOK], iters=99, batch=1, dataset=dataset, **PLAIN)


def stop_of(shares, batch, max_share=None):
    rng, limit = random.Random(0), SampleLimit(max_share)
    for at, share in enumerate(shares, 1):
        limit.begin(batch)
        limit.lose(lost := sum(rng.random() < share for _ in range(batch)))
        if lost and limit.excess():
            return at
    return None


@pytest.mark.parametrize('batch', [1, 2, 16, 256])
def test_scattered_samples_and_one_damaged_folder_never_reach_the_limit(batch):
    assert stop_of([0.03] * (300_000 // batch), batch) is None
    assert stop_of([*[0] * 500, *[1] * 15, *[0] * 500], batch) is None


@pytest.mark.parametrize('batch', [8, 256])
@pytest.mark.parametrize('start', [0, 1000])
def test_a_tenth_reaches_the_limit_within_100_iterations(batch, start):
    assert start < stop_of([0] * start + [0.1 + 0.02 * bool(start)] * 100, batch)


def verdict_of(size, suspects, fails):
    runs, count = GroupTest(size).runs(suspects), 0
    try:
        rows = next(runs)
        while True:
            count += 1
            rows = runs.send(Result.FAILED if fails(set(rows)) else Result.PASSED)
    except StopIteration as end:
        return set(end.value.culprits), count


@settings(max_examples=200)
@given(st.integers(2, 64), st.sets(st.integers(0, 63), max_size=4), st.sets(st.integers(0, 63)))
def test_the_search_finds_exactly_the_bad_rows_whatever_the_suspects(size, bad, suspects):
    bad, suspects = ({row for row in rows if row < size} for rows in (bad, suspects))
    assert verdict_of(size, sorted(suspects), lambda rows: rows & bad)[0] == bad


@pytest.mark.parametrize('odd', range(8))
def test_a_row_that_fails_only_beside_others_is_found(odd):
    assert verdict_of(8, [], lambda rows: odd in rows and len(rows) > 1)[0] == {odd}


def test_a_row_that_fails_only_alone_is_not_blamed():
    assert verdict_of(16, [], lambda rows: 4 in rows or len(rows) == 1)[0] == {4}


def test_the_search_ends_soon_if_everything_fails():
    culprits, count = verdict_of(1024, [], bool)
    assert not culprits and count < 30


def test_known_rows_need_few_runs():
    assert verdict_of(256, [7, 99], lambda rows: rows & {7, 99}) == ({7, 99}, 4)


@pytest.mark.usefixtures('tensors_on_device')
def test_guard_trains_the_rest_of_a_batch_with_a_word_that_is_too_long_for_ctc():
    def trained(words_of):
        model = network()
        guard = guard_for(model)

        def loss(images, lengths):
            scores = model(images).log_softmax(2).transpose(0, 1).cpu()
            words = torch.tensor([1, 2] * 5, device='cpu').expand(len(images), -1)
            return torch.nn.functional.ctc_loss(scores, words, [6] * len(images), lengths)

        for at, images in enumerate(torch.randn(6, 4, 6, 16)):
            if rows := words_of(at):
                guard.step(loss, images[rows], [9 if row == 2 else 3 for row in rows])
        return model.state_dict()

    assert_same(trained(lambda at: [0, 1, 2, 3]), trained(lambda at: [0, 1, 3] * (at >= 3)))
