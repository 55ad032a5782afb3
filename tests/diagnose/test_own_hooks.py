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
