import random

import pytest

from mmoom.diagnose import text
from tests.diagnose.cases import CASES, FULL, detector_log, log_of, yolo_rows
from tests.diagnose.pastings import PASTINGS
from tests.support.explaining import explain

EMPTY = '05/02 11:55:00 - mmengine - ERROR - The testing results of the whole dataset is empty.\n'
TABLES = {
    'tabs': ('Step\tTraining Loss\tValidation Loss\tMean Iou', '{}\t{}\tNo log\t0.31'),
    'spaces': ('epoch     train_loss  accuracy  time', '{}         {}    0.91  00:41'),
    'markdown': ('| Epoch | Loss | Accuracy |\n|---|---|---|', '| {} | {} | 0.91 |'),
    'csv': ('epoch,train/box_loss,metrics/mAP50(B)', '{},{},0.31'),
    'loss-first': ('loss,grad_norm,step', '{1},0.5,{0}'),
    'csv-of-a-spreadsheet': ('"epoch";"train/box_loss";"lr"', '"{}";"{}";"0,01"'),
}


def table(form, *losses):
    header, row = TABLES[form]
    return '\n'.join([header, *(row.format(*cells) for cells in enumerate(losses, 1))])


@pytest.mark.parametrize('form', TABLES)
def test_a_table_is_read_by_its_header(form):
    assert explain(table(form, 1.31, 0.92, 0.85)).status == 'no-error'
    assert explain(table(form, 1.31, 0.92, 'nan')).causes == ['non-finite']
    assert explain(table(form, 1.31, 0.92, 7301.5)).causes == ['divergence']


def test_a_header_holds_for_rows_in_later_blocks(monkeypatch):
    monkeypatch.setattr(text, 'BLOCK_CHARS', 3000)
    monkeypatch.setattr(text, 'CONTEXT_CHARS', 1000)
    assert explain(table('csv', *[0.5] * 2000, 'nan')).causes == ['non-finite']


@pytest.mark.parametrize(
    'line',
    [
        "{{'loss': {}, 'learning_rate': 5e-05}}",
        '{{"lr": 0.01, "decode.loss_ce": {}, "step": 50}}',
        ' 12%|#| 60/500 [00:20<02:31, 2.9it/s, train_loss={}]',
        'Epoch: [0][ 10/500]  Loss {} (1.02)',
        'global step 41: loss = {} (0.3 sec/step)',
    ],
)
def test_a_rise_is_seen_in_the_fields_of_other_trainers(line):
    log = '\n'.join(line.format(loss) for loss in (1.31, 0.92, 7301.5))
    assert explain(log).causes == ['divergence']


def test_the_rise_is_given_with_its_size_and_place():
    (finding,) = explain(CASES['blown-up'][0]).findings
    assert 'from about 1.14 to 9.021e+04, first at Epoch(train) [3][150/700]' in finding.reason
    assert finding.certain and 'DivergenceHook' in finding.advice[0]


def test_a_slow_rise_is_seen_too():
    assert explain(log_of(*(f'{1.01**i:.4f}' for i in range(500)))).causes == ['divergence']


def noisy_decline():
    noise = random.Random(0)
    return log_of(*(f'{4 / (1 + i / 9) * noise.lognormvariate(0, 0.7):.4f}' for i in range(200)))


HEALTHY = {
    'noisy': noisy_decline(),
    'large-at-first': log_of('18211.5012', '903.1180', '310.4471'),
    'a-second-run': log_of('950.0000', *['1.0000'] * 60, '940.0000'),
    'a-term-that-starts-near-0': detector_log('0.0000', '0.0003', '0.0410', '1.4200'),
    'converged': log_of(*['0.0100'] * 9, *['0.0000'] * 4),
    'a-term-that-is-off': 'loss: 0.5120  loss_mask: 0.0000\n' * 3,
    'a-loss-scale': 'loss: 0.5120  loss_scale: 2.0\nloss: 0.5010  loss_scale: 65536.0\n',
    'a-config': 'loss_bbox=dict(loss_weight=0.0)\n' * 2 + 'loss_weight=1.0\nloss_weight=500.0',
    'one-class-in-yolov5': yolo_rows(*[(0.0811, 0.0402, 0)] * 4),
    'a-nan-score': 'Epoch  Loss  Dice\n1  0.51  nan\n2  0.42  nan\n',
}


@pytest.mark.parametrize('pasting', PASTINGS)
def test_healthy_losses_raise_no_alarm_however_they_are_pasted(pasting):
    paste = str if pasting == 'inside-a-log' else PASTINGS[pasting]  # that log has its own losses
    assert [name for name, log in HEALTHY.items() if explain(paste(log)).findings] == []


def test_a_spike_that_came_back_is_only_noted():
    answer = explain(log_of('1.2', '880.5', '1.3', '1.1', '1.0'))
    assert answer.status == 'no-error' and 'to 880.5' in answer.notes[0]


def test_a_nan_long_after_a_spike_is_not_blamed_on_it():
    assert explain(log_of('1.2', '880.5', '1.3', '1.1', '1.0', 'nan')).causes == ['non-finite']


def test_a_healthy_row_shows_that_training_went_on():
    assert 'goes on' in explain(FULL + yolo_rows((1.6, 2.5, 1.4))).notes[0]


@pytest.mark.parametrize(
    'log, causes, advice',
    [
        ('', ['not-memory'], 'class names'),
        (detector_log('0.0000', '0.0000'), ['not-memory'], 'class names'),
        (log_of('1.2', 'nan'), ['non-finite'], 'NaNSkipHook'),
        (log_of('1.2', '50112.7'), ['divergence'], 'DivergenceHook'),
    ],
)
def test_empty_results_are_put_down_to_what_the_losses_show(log, causes, advice):
    answer = explain(log + EMPTY)
    assert [item.cause for item in answer.findings] == causes
    assert advice in answer.findings[0].advice[0]
