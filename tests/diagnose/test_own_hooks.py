import pytest

from tests.diagnose.cases import CASES, FULL, log_of, traceback
from tests.diagnose.pastings import PASTINGS
from tests.support.explaining import explain

CALLS_FOR = {
    'NaNSkipHook': log_of('1.2', 'nan'),
    'DivergenceHook': CASES['blown-up'][0],
    'AutoBatchHook': FULL,
    'MemoryLeakHook': 'Killed',
}


@pytest.mark.parametrize('hook', CALLS_FOR)
@pytest.mark.parametrize(
    'sign',
    [
        'before_train:\n(VERY_LOW    ) CheckpointHook\n(LOWEST      ) {}\n',
        "custom_hooks = [\n    dict(type='mmoom.{}'),\n]\n",
        '"custom_hooks": [{{"type": "{}"}}]\n',
        'python tools/train.py net.py --cfg-options default_hooks.ours.type=mmoom.{}\n',
    ],
)
def test_a_hook_that_the_run_has_is_not_suggested(hook, sign):
    assert hook in explain(CALLS_FOR[hook]).as_text()
    for name, paste in PASTINGS.items():
        (finding,) = explain(paste(sign.format(hook) + CALLS_FOR[hook])).findings
        assert finding.advice and hook not in ' '.join(finding.advice), name


def test_a_hook_that_is_only_suggested_is_suggested_again():
    suggestion = "Add dict(type='mmoom.DivergenceHook') to custom_hooks.\n"
    assert 'DivergenceHook' in explain(suggestion + CASES['blown-up'][0]).as_text()


def test_divergence_hook_stands_for_nan_skip_hook():
    log = '(LOWEST      ) DivergenceHook\n' + CALLS_FOR['NaNSkipHook']
    assert 'NaNSkipHook' not in explain(log).as_text()


def test_a_traceback_through_a_hook_shows_that_it_is_there():
    frames = traceback('site-packages/mmoom/oom/policy.py', 'outcome = inner(recipe)')
    assert 'AutoBatchHook' not in explain(frames + FULL).as_text()


TRAINING_STEPS = [
    ('lightning', traceback('lib/lightning/pytorch/loops/optimization/automatic.py', 'closure()')),
    ('lightning', traceback('lib/pytorch_lightning/loops/optimization/automatic.py', 'closure()')),
    ('transformers', traceback('lib/transformers/trainer.py', 'loss = f()', 'training_step')),
]


@pytest.mark.parametrize(('library', 'frames'), TRAINING_STEPS)
def test_another_trainers_step_gets_its_callback_and_no_hook(library, frames):
    for name, paste in PASTINGS.items():
        (finding,) = explain(paste(frames + FULL)).findings
        assert f'mmoom.{library}.GuardCallback' in finding.advice[0], name
        assert 'Hook' not in ' '.join(finding.advice)
    assert 'divergence=True' in explain(CALLS_FOR['DivergenceHook'] + frames).as_text()
    for file in (f'mmoom/integrations/{library}/train_step.py', 'deepspeed/runtime/engine.py'):
        assert 'GuardCallback' not in explain(frames + traceback(file, 'f()') + FULL).as_text()


def test_no_callback_is_suggested_outside_a_training_step():
    frames = traceback('lib/transformers/trainer.py', 'loss = f()', 'prediction_step')
    assert 'GuardCallback' not in explain(frames + FULL).as_text()
