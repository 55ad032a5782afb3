import re

from mmoom.commands.report.chart import KIND_COLOURS, curves_of, draw_chart
from mmoom.commands.report.runs import find_runs
from tests.commands.report.sample_run import events_of, write_eventful_run


def chart_of(folder):
    """The SVG, and its labels, which matplotlib leaves in comments beside their outlines."""
    (run,) = find_runs(folder)
    svg = draw_chart(run, curves_of(run)[0]).decode()
    return svg, set(re.findall('<!-- (.*?) -->', svg))


def test_every_curve_rank_and_kind_of_event_is_drawn(tmp_path):
    write_eventful_run(tmp_path)
    svg, labels = chart_of(tmp_path)
    assert {'loss', 'memory in use on the host (MiB)', 'rank 0', 'rank 1', 'leak found'} <= labels
    assert 'out of memory: split the batch (val)' in labels
    assert len(re.findall(f'<use [^>]*fill: {KIND_COLOURS["non_finite"]}', svg)) == 2


def test_a_test_run_is_drawn_over_its_batches(tmp_path):
    events_of(tmp_path).write('oom', 'test', 4, 'split')
    assert {'test batch', '4', 'out of memory: split the batch'} <= chart_of(tmp_path)[1]


def test_a_spike_gets_a_log_scale_with_plain_labels(tmp_path):
    for iteration, loss in enumerate([1, 1, 1, 1e4], 1):
        events_of(tmp_path).write('loss', 'train', iteration, 'sample', loss=loss)
    assert {'10', '100', '1000'} <= chart_of(tmp_path)[1]


def test_skipped_spikes_and_rewinds_are_drawn_on_the_loss(tmp_path):
    events = events_of(tmp_path)
    for iteration in range(1, 60):
        events.write('loss', 'train', iteration, 'sample', loss=1.5)
    events.write('divergence', 'train', 12, 'skip', where='loss', value=340000.0, usual=1.5)
    events.write('divergence', 'train', 55, 'rewind', to=21, lr_scale=1.0)
    labels = {label.strip() for label in chart_of(tmp_path)[1]}
    assert {'spike: skipped', 'diverged: rewound', '3.4e+05', 'back to 21'} <= labels


def test_a_loss_that_was_never_finite_leaves_nothing_to_draw(tmp_path):
    events_of(tmp_path).write('loss', 'train', 1, 'sample', loss=float('nan'))
    (run,) = find_runs(tmp_path)
    assert curves_of(run) == ([], []) and draw_chart(run, []) is None


def test_the_gauge_that_leaks_joins_the_main_curves(tmp_path):
    events = events_of(tmp_path)
    events.write('memory', 'train', 1, 'sample', heap=1, resident=2, shared=0, workers=3)
    events.write('leak', 'train', 1, 'report', gauge='workers')
    assert curves_of(find_runs(tmp_path)[0]) == (['workers', 'resident'], ['heap'])
