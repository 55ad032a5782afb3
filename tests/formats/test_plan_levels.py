"""Version 1 stored a plan as a level. What each level means must never change."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from mmoom import Guard
from tests.support import faults
from tests.support.runs import Call, assert_same

LADDER = [{'0': 1}, {'0': 1, '1': 1}]
# For each batch size, the rows of a step's passes at levels 3 and up.
SPLITS = {
    2: [[1] * 2] * 2,
    4: [[2, 2], [2, 1, 1], [1] * 4, [1] * 4],
    5: [[3, 2], [2, 2, 1], [2, 1, 1, 1], [1] * 5, [1] * 5],
    8: [[4, 4], [3, 3, 2], [2] * 4, [2, 2, 1, 1, 1, 1], [1] * 8, [1] * 8],
}


class Rows(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(3)))


def step_at(level, size):
    """The rows of each pass that trains, and the blocks that were run again."""
    model, rows, calls = Rows(), [], [0] * 3
    for index, block in enumerate(model):
        block[0].register_forward_hook(
            lambda *_, i=index: calls.__setitem__(i, calls[i] + torch.is_grad_enabled())
        )

    def compute_loss(batch):
        if torch.is_grad_enabled():
            rows.append(len(batch))
        return model(batch).square().mean()

    guard = Guard(model, torch.optim.SGD(model.parameters(), lr=0.1))
    plans = dict(ladder=LADDER, book=[[0, 0, level, 4, 0]], counters={})
    guard.load_state_dict(dict(version=1, plans=plans))
    guard.step(compute_loss, torch.randn(size, 2))
    first = next(
        i for i in range(len(rows)) if sum(rows[i:]) == size
    )  # measuring passes come first
    return rows[first:], [index for index, count in enumerate(calls) if count > len(rows)]


@pytest.mark.parametrize('size', SPLITS)
def test_each_level_gives_the_plan_that_it_gave_in_version_1(size):
    exact = [([size], []), ([size], [0]), ([size], [0, 1])]
    split = [(rows, [0, 1]) for rows in SPLITS[size]]
    expected = [*exact, *split, split[-1]]  # a level past the last means the last
    assert [step_at(level, size) for level in range(len(expected))] == expected


def resumed(train, tmp_path, state, *hooks, **settings):
    train('toy', [dict(type='CheckpointHook')], epochs=1, iters=2, work_dir=tmp_path, **settings)
    checkpoint = torch.load(tmp_path / 'epoch_1.pth', weights_only=False)
    torch.save({**checkpoint, 'mmoom': state}, tmp_path / 'stored.pth')
    resume = dict(resume=True, load_from=str(tmp_path / 'stored.pth'))
    return train(
        'toy', [dict(type='AutoBatchHook'), *hooks], epochs=2, iters=2, **resume, **settings
    )


@pytest.mark.parametrize(
    ('size', 'level', 'preprocessed'),
    [(4, 5, [4]), (4, 6, [1] * 4), (5, 6, [5]), (5, 7, [1] * 5)],
)
def test_only_the_last_level_splits_before_the_preprocessor(
    train, tmp_path, size, level, preprocessed
):
    def watch(runner):
        forward = runner.model.data_preprocessor.forward

        def noting(data, *args):
            if torch.is_grad_enabled() and runner.iter == 2:
                seen.append(len(data['inputs']))
            return forward(data, *args)

        runner.model.data_preprocessor.forward = noting

    seen, ladder = [], [{'backbone.0': 1}, {'backbone.0': 1, 'backbone.1': 1}]
    plans = dict(ladder=ladder, book=[[0, 0, level, 4, 0]], counters={})
    resumed(train, tmp_path, dict(version=1, plans=plans), Call(before_train=watch), batch=size)
    assert seen == preprocessed


def test_a_stored_sample_resumes_with_its_plans_and_counters(train, tmp_path):
    """Its first batch had one block recomputed, and its second, larger one was split in four."""
    state = json.loads((Path(__file__).parent / 'state_v1_with_plans.json').read_text())
    dataset = dict(crowds=dict.fromkeys(range(8), 1), sizes={5: 64})
    settings = dict(batch=4, size=32, dataset=dataset, changes=dict(dropout=0.0, frozen_norm=True))
    first_block = faults.Inject('backbone.0.0', {2}, lambda _: None)
    run = resumed(train, tmp_path, state, first_block, **settings)
    kept, _ = run.events('oom')
    assert 'kept the plan from before the resume' in kept['message'] and 'error' not in kept
    (summary,) = run.events('oom', 'summary')
    assert (summary['recomputed_batches'], summary['split_batches'], first_block.fired) == (2, 2, 2)
    assert_same(run.weights, train('toy', epochs=2, iters=2, **settings).weights, atol=1e-6)
