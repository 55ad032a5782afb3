"""A model that keeps state in evaluation gives the stock run's predictions, or the run stops."""

import pytest
from mmengine.registry import MODELS

from mmoom import TrainingStopped
from tests.support import faults
from tests.support.runs import ALL_HOOKS, Call, build
from tests.support.toy import Toy


@MODELS.register_module(force=True)
class Tracker(Toy):
    def __init__(self, uses_state=True):
        super().__init__()
        self.uses_state, self.frames = uses_state, []

    def forward(self, inputs, data_samples, mode):
        self.frames.append(len(inputs))
        for sample in super().forward(inputs, data_samples, mode):
            sample.frame = len(self.frames) * self.uses_state
        return data_samples


def frames(folder, hooks, uses_state=True, **val):
    model = dict(type='Tracker', uses_state=uses_state)
    run = build(model, hooks, work_dir=folder, val=val)
    run.runner.val()
    return [(one['img_id'], one['frame']) for one in run.runner.val_evaluator.metrics[0].seen]


def running_out(when):
    def fail(module, inputs):
        if when(inputs[0]):
            faults.fail_allocation()

    return Call(before_run=lambda runner: runner.model.head.register_forward_pre_hook(fail))


def test_naming_the_layer_of_a_nan_shows_no_frame_twice(tmp_path):
    val = dict(batch=1, faults={1: 'nan'})
    assert frames(tmp_path, ALL_HOOKS, **val) == frames(tmp_path, [], **val)


def test_a_frame_that_ran_out_of_memory_counts_once(tmp_path):
    calls = iter(range(9))
    hooks = [*ALL_HOOKS, running_out(lambda _: next(calls) == 2)]
    assert frames(tmp_path, hooks, batch=1) == frames(tmp_path, [], batch=1)


def test_a_split_that_changes_the_predictions_stops_the_run(tmp_path):
    with pytest.raises(TrainingStopped, match='a split changes its predictions'):
        frames(tmp_path, [*ALL_HOOKS, running_out(lambda rows: len(rows) > 1)], batch=2)


def test_state_that_no_prediction_depends_on_allows_a_split(tmp_path):
    hooks = [*ALL_HOOKS, running_out(lambda rows: len(rows) > 2)]
    assert frames(tmp_path, hooks, False, batch=4) == frames(tmp_path, [], False, batch=4)
