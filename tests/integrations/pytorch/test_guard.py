import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmoom import Guard, TrainingStopped
from mmoom.events.file import read_events
from mmoom.memory.tensor_meter import TensorMeter
from tests.support import amp, faults
from tests.support.plain import batches, by_hand, guarded, limited_to, make_model
from tests.support.runs import assert_same

NEEDS_SCATTER = pytest.mark.only_on('cpu', 'cuda', reason="the simulated device can't scatter")


@pytest.mark.parametrize('wrap', [None, pytest.param(nn.DataParallel, marks=NEEDS_SCATTER)])
@pytest.mark.parametrize('accumulate', [1, 3])
@pytest.mark.parametrize('bad', [set(), {0, 2}, {3, 4, 5}])
def test_a_loop_ends_as_one_written_by_hand_without_the_bad_batches(wrap, accumulate, bad):
    settings = dict(accumulate=accumulate, wrap=wrap)
    assert_same(guarded(batches(9, bad), **settings)[0], by_hand(batches(9), omit=bad, **settings))


def test_a_grad_scaler_keeps_its_overflows_and_loses_only_a_true_nan():
    scalers = [amp.grad_scaler(init_scale=2.0**22) for _ in range(2)]
    weights, _ = guarded(batches(12, {9}), scaler=scalers[0])
    assert_same(weights, by_hand(batches(12), omit={9}, scaler=scalers[1]))
    assert scalers[0].get_scale() == scalers[1].get_scale() < 2**22


def test_a_skip_returns_the_last_loss_and_names_the_file_and_the_term(caplog):
    model = make_model()
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def compute_loss(images, labels, paths):
        return dict(
            loss_cls=F.cross_entropy(model(images), labels), loss_decay=model[-1].bias.norm()
        )

    paths = [f'train/{index}.jpg' for index in range(8)]
    first, second = (guard.step(compute_loss, *batch, paths=paths) for batch in batches(2, {1}))
    assert guard.skipped and second == first > 0 and not first.requires_grad
    assert '(loss_cls). train/1.jpg has 1 NaN values.' in caplog.text


@pytest.mark.parametrize(('share', 'action', 'atol'), [(0.7, 'recompute', 0), (0.2, 'split', 1e-6)])
def test_running_out_of_memory_is_rescued(tmp_path, share, action, atol):
    settings, data = dict(frozen=action == 'split'), batches(3, size=64)
    with TensorMeter() as free:
        expected = by_hand(data, **settings)
    limit = free.peak * share

    def make(model):  # a hook keeps blocks from running in chunks, which would avoid the split
        for module in model.modules():
            module.register_forward_hook(lambda *_: None)
        return model

    with limited_to(limit) as option:
        weights, _ = guarded(data, log_dir=tmp_path, wrap=make, **settings, **option)
    events = read_events(tmp_path / 'mmoom' / 'events_rank0.jsonl')
    assert next(event['action'] for event in events if event['kind'] == 'oom') == action
    assert_same(weights, expected, atol=atol)


def test_a_sample_that_fits_only_without_gradients_is_left_out_like_a_larger_one():
    model = nn.Linear(1, 1)
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def compute_loss(sizes):
        if sizes.sum() * (3 if torch.is_grad_enabled() else 1) > 100:
            faults.fail_allocation()
        return model(sizes).mean()

    guard.step(compute_loss, torch.tensor([[200.0], [50.0], [1.0], [1.0]]))
    assert not guard.skipped and guard.state_dict()['plans']['counters']['skipped_samples'] == 2


def test_a_table_of_yolo_targets_is_never_split_as_if_it_had_a_row_an_image():
    model, seen = make_model(), []
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def compute_loss(images, targets):
        seen.append((len(images), len(targets)))
        faults.fail_allocation()

    guard.step(compute_loss, torch.randn(4, 3, 8, 8), torch.zeros(4, 6))
    assert guard.skipped and set(seen) == {(4, 4)}


def test_images_that_the_step_changes_in_place_are_restored_for_a_retry():
    def run(failing):
        model, calls = make_model(), []
        guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))

        def compute_loss(images, labels):
            loss = F.cross_entropy(model(images.mul_(2)), labels)
            calls.append(guard.state_dict()['iteration'])
            if calls[-1] in failing and calls.count(calls[-1]) == 1:
                faults.fail_allocation()
            return loss

        for batch in batches(3, size=64):
            guard.step(compute_loss, *batch)
        return model.state_dict()

    assert_same(run({1, 3}), run(set()))


def test_a_leak_in_the_loops_own_variable_is_named():
    model, history = make_model(), []
    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.01), stop_on_leak=True)
    with pytest.raises(TrainingStopped, match='`history`'):
        for batch in batches(100):
            guard.step(lambda images, labels: F.cross_entropy(model(images), labels), *batch)
            history.append(torch.ones(2**18))


def test_each_step_adds_a_point_to_the_memory_curves(tmp_path):
    guarded(batches(3), log_dir=tmp_path)
    events = read_events(tmp_path / 'mmoom' / 'events_rank0.jsonl')
    assert [event['iter'] for event in events if event['kind'] == 'memory'] == [1, 2, 3]


def test_the_summary_counts_the_skipped_batches(tmp_path):
    _, guard = guarded(batches(4, {1}), log_dir=tmp_path)
    guard.summarise()
    events = read_events(tmp_path / 'mmoom' / 'events_rank0.jsonl')
    summaries = [event['kind'] for event in events if event['action'] == 'summary']
    assert summaries == ['non_finite', 'time']


def test_the_state_is_plain_data_and_is_taken_back():
    _, guard = guarded(batches(4, {1}), accumulate=3)
    state = json.loads(json.dumps(guard.state_dict()))
    _, resumed = guarded([], accumulate=3)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state and (state['skips']['total'], state['iteration']) == (1, 4)


@pytest.mark.parametrize(
    ('arguments', 'expectation'),
    [
        (dict(accumulate=0), pytest.raises(ValueError, match='accumulate')),
        (dict(clip_grad_norm=math.nan), pytest.raises(ValueError, match='clip_grad_norm')),
        (dict(stop_on_leak='no'), pytest.raises(ValueError, match='stop_on_leak')),
        (dict(), pytest.raises(TypeError, match='a tensor with one value')),
    ],
)
def test_wrong_use_names_the_fix(arguments, expectation):
    model = make_model()
    with expectation:
        Guard(model, torch.optim.SGD(model.parameters(), lr=0.1), **arguments).step(
            model, batches(1)[0][0]
        )
