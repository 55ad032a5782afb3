import numpy as np
import pytest
import torch
from mmengine.evaluator import BaseMetric

from mmoom import TrainingStopped
from tests.support import card, faults
from tests.support.data import file_name
from tests.support.runs import build

HOOK = dict(type='AutoBatchHook')


class Counting(BaseMetric):
    """It has counted a batch's first sample by the time that it fails on the second."""

    default_prefix = 'test'

    def __init__(self, fails):
        super().__init__()
        self.fails, self.total, self.seen = fails, torch.zeros(()), 0

    def process(self, data_batch, data_samples):
        for sample in data_samples:
            if sample['img_id'] == 3:
                self.fails(sample['scores'])
            self.results.append(sample['img_id'])
            self.total += sample['scores'].sum().cpu()
            self.seen += 1

    def compute_metrics(self, results):
        return dict(order=list(results), total=float(self.total), seen=self.seen)


def validate(folder, hooks, fails, state=None, kind=Counting, **val):
    run = build('toy', hooks, work_dir=folder, val=dict(length=6, **val), log_level='WARNING')
    run.runner.val_evaluator.metrics[:] = [kind(fails)]
    run.runner.val_evaluator.metrics[0].state = state
    run.runner.hooks[:] = [hook for hook in run.runner.hooks if 'mmoom' in type(hook).__module__]
    return run, run.runner.val()


def once():
    pending = [faults.fail_allocation]
    return lambda _: pending and pending.pop()()


def test_a_metric_that_runs_out_counts_each_sample_once(tmp_path):
    run, metrics = validate(tmp_path / 'guarded', [HOOK], once())
    assert metrics == validate(tmp_path / 'stock', [], lambda _: None)[1]
    (event,) = run.events('oom', 'cpu')
    assert 'No sample was lost or counted twice' in event['message']
    assert 'Counting' in event['message'] and file_name(3) in event['message']
    assert 'process' not in vars(run.runner.val_evaluator.metrics[0])


class Confusion(Counting):
    def process(self, data_batch, data_samples):
        for sample in data_samples:
            super().process(data_batch, [sample])
            self.add(self)

    def compute_metrics(self, results):
        return dict(state=self.read(self), **super().compute_metrics(results))


def add_to_total(metric):
    metric.results[0] += 100


KINDS = dict(
    array=(lambda: np.zeros((200, 200)), lambda m: m.state.__iadd__(1), lambda m: m.state.sum()),
    lists=(
        lambda: {label: [] for label in range(2000)},
        lambda m: m.state[1999].append(0),
        lambda m: len(m.state[1999]),
    ),
    module=(
        lambda: torch.nn.BatchNorm1d(1),
        lambda m: m.state.num_batches_tracked.add_(1),
        lambda m: int(m.state.num_batches_tracked),
    ),
    running_total=(lambda: None, add_to_total, lambda m: m.results[0]),
)


def confusion(add, read):
    return type('Confusion', (Confusion,), dict(add=staticmethod(add), read=staticmethod(read)))


@pytest.mark.parametrize('name', KINDS)
def test_counts_of_any_kind_are_put_back(tmp_path, name):
    make, *uses = KINDS[name]
    _, metrics = validate(tmp_path / 'a', [HOOK], once(), make(), confusion(*uses))
    assert metrics == validate(tmp_path / 'b', [], lambda _: None, make(), confusion(*uses))[1]


@pytest.mark.parametrize(
    'make',
    [lambda: np.zeros(2**23), lambda: torch.zeros(2**20), lambda: [[] for _ in range(2**15)]],
)
def test_counts_that_are_too_large_to_copy_stop_the_run(tmp_path, make):
    kind = confusion(
        lambda m: m.state[0].append(1) if type(m.state) is list else m.state.__iadd__(1), id
    )
    with pytest.raises(TrainingStopped, match='too large to put back'):
        validate(tmp_path, [HOOK], once(), make(), kind)


@card.needs_cuda
def test_a_metric_too_large_for_the_gpu_runs_on_the_cpu(tmp_path):
    _, metrics = validate(tmp_path / 'a', [HOOK], lambda x: x.is_cuda and faults.fail_allocation())
    assert metrics == validate(tmp_path / 'b', [], lambda _: None)[1]


def test_a_metric_that_fits_nowhere_stops_with_the_image_and_its_size(tmp_path):
    with pytest.raises(TrainingStopped, match=rf'Counting ran out.*{file_name(3)} \(48x48'):
        validate(tmp_path, [HOOK], faults.fail_allocation, batch=1, sizes={3: 48})


def test_any_other_error_of_a_metric_is_left_alone(tmp_path):
    with pytest.raises(KeyError, match='absent'):
        validate(tmp_path, [HOOK], lambda _: {}['absent'])


class Tempered(Counting):
    def process(self, data_batch, data_samples):
        for sample in data_samples:
            sample['scores'] *= 2
        super().process(data_batch, data_samples)


def test_a_second_try_gets_the_inputs_as_they_were(tmp_path):
    _, metrics = validate(tmp_path / 'guarded', [HOOK], once(), kind=Tempered)
    assert metrics == validate(tmp_path / 'stock', [], lambda _: None, kind=Tempered)[1]
