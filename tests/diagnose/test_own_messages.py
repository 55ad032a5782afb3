"""`explain` on what the hooks really write."""

import traceback

import pytest

from mmoom import TrainingStopped
from tests.diagnose.pastings import PASTINGS
from tests.leaks import faults as leaks
from tests.support import faults, runs
from tests.support.explaining import explain
from tests.support.runs import DIVERGENCE, Call

NAN_SKIP = dict(type='NaNSkipHook')
QUIET = dict(default_hooks=dict(checkpoint=None, logger=dict(type='LoggerHook', interval=50)))
SAMPLES = range(400)


def loss_times(factor, iterations):
    return faults.Inject('criterion', iterations, lambda loss: loss * factor)


def ruinous_rate_from(iteration):
    def spoil(runner):
        if runner.iter >= iteration:
            runner.optim_wrapper.optimizer.param_groups[0]['lr'] = 1e30

    return Call(before_train_iter=spoil)


def steep_from(iteration):
    """Every update overshoots, whichever weights it starts from."""
    scores, iterations = [], range(iteration, 200)
    return [
        faults.Inject('head', iterations, scores.append),
        faults.Inject('criterion', iterations, lambda _: 1e6 * (scores.pop() - 1).square().mean()),
    ]


def faulty(kind, samples):
    return dict(faults=dict.fromkeys(samples, kind))


# name: (makes the hooks, the dataset, the causes, words of the best advice)
STOPS = {
    'nan-pixels': (lambda: [NAN_SKIP], faulty('nan', SAMPLES), ['non-finite'], 'Fix or remove'),
    'nan-from-the-start': (
        lambda: [NAN_SKIP, loss_times(float('nan'), range(200))],
        {},
        ['non-finite'],
        'mmoom replay',
    ),
    'nan-later': (
        lambda: [NAN_SKIP, loss_times(float('nan'), range(5, 200))],
        {},
        ['non-finite', 'divergence'],
        'mmoom replay',
    ),
    'diverged': (lambda: [DIVERGENCE, ruinous_rate_from(13)], {}, ['divergence'], 'mmoom replay'),
    'spikes': (lambda: [DIVERGENCE, *steep_from(13)], {}, ['divergence'], 'mmoom replay'),
    'bright-images': (
        lambda: [DIVERGENCE],
        faulty('bright', SAMPLES[41::2]),
        ['not-memory'],
        'Fix or',
    ),
    'missing-files': (
        lambda: [NAN_SKIP],
        faults.unreadable(SAMPLES[5::2]),
        ['not-memory'],
        'Fix or remove',
    ),
    'no-room': (
        lambda: [dict(type='AutoBatchHook', memory_limit='1MiB')],
        dict(size=256),
        ['process-cap'],
        'Raise or remove',
    ),
    'leak': (
        lambda: [dict(type='MemoryLeakHook', stop_on_leak=True), leaks.list_on_a_module()],
        {},
        ['leak'],
        'Clear or bound',
    ),
    'twice-in-the-config': (
        lambda: [dict(NAN_SKIP, max_consecutive=2), dict(NAN_SKIP, max_consecutive=3)],
        {},
        ['not-memory'],
        'its message asks for',
    ),
}


@pytest.mark.parametrize('name', STOPS)
def test_a_stop_is_explained_without_suggesting_the_hook_that_made_it(tmp_path, name):
    hooks, dataset, causes, advice = STOPS[name]
    run = runs.build('toy', hooks(), iters=200, dataset=dataset, work_dir=tmp_path, **QUIET)
    with pytest.raises(TrainingStopped) as stop:
        run.runner.train()
    printed = ''.join(traceback.format_exception_only(TrainingStopped, stop.value))
    for text in (run.log + printed, *(paste(printed) for paste in PASTINGS.values())):
        answer = explain(text)
        assert answer.causes == causes
        assert advice in answer.findings[0].advice[0]
        assert f'dd {hooks()[0]["type"]}' not in answer.as_text()


@pytest.mark.parametrize(
    'hook, dataset, cause',
    [
        (NAN_SKIP, faulty('nan', [5]), 'non-finite'),
        (NAN_SKIP, faults.unreadable([5]), 'not-memory'),
        (DIVERGENCE, faulty('bright', [27]), 'divergence'),
        (dict(type='AutoBatchHook', memory_limit='4MiB'), dict(sizes={5: 64}), 'process-cap'),
    ],
)
def test_a_rescue_is_explained_but_does_not_hide_a_later_error(train, hook, dataset, cause):
    log = train('toy', [hook], iters=16, dataset=dataset, **QUIET).log
    assert explain(log).causes == [cause]
    assert hook['type'] not in explain(log).as_text()
    later = explain(log + 'Killed')
    assert later.causes == ['host-memory'] and f'went on after: {cause}' in later.notes[0]


def test_a_leak_that_was_reported_is_named_when_the_run_is_killed(train):
    hooks = [dict(type='MemoryLeakHook'), leaks.list_on_a_module()]
    answer = explain(train('toy', hooks, iters=100, **QUIET).log + 'Killed')
    assert answer.causes == ['host-memory', 'leak']
    assert 'model.backbone.feature_history (a list) grows' in answer.findings[1].reason
    assert 'MemoryLeakHook' not in answer.as_text()


def test_a_healthy_run_with_every_hook_has_no_error(train):
    log = train('toy', [*runs.ALL_HOOKS, DIVERGENCE], iters=12, val=dict(length=2, batch=1)).log
    assert explain(log).as_text() == 'Found no error in this text.'


def test_a_stop_whose_code_is_unknown_is_quoted():
    (finding,) = explain('mmoom.errors.TrainingStopped: The disk is slow. [later/stop]').findings
    assert 'mmoom stopped the run: "The disk is slow.' in finding.reason
