"""The markers that a test gets from its folder, fixtures and parameters. See pyproject.toml."""

import pytest

# The start of a test's path. A new folder needs no entry: its tests then run on most CPU stacks.
_PATHS = dict(
    process=('end_to_end/',),
    trainer=('integrations/transformers/', 'integrations/lightning/'),
    text=('diagnose/', 'commands/report/', 'tools/', 'test_layout.py'),
    mmengine=(
        'integrations/mmengine/',
        'commands/check/',
        'commands/fit/',
        'commands/replay/',
        'hooks/test_auto_batch_evaluation.py',
        'hooks/test_exclude.py',
        'hooks/test_guard_hook.py',
        'hooks/test_healthy_runs.py',
        'hooks/test_mixed_precision.py',
        'hooks/test_nan_skip.py',
        'hooks/test_pure_python_config.py',
        'hooks/test_vis_backends.py',
        'resume/',
    ),
    device=(
        'batch/',
        'commands/replay/',
        'data/test_targets.py',
        'distributed/',
        'hooks/test_auto_batch',
        'hooks/test_divergence.py',
        'hooks/test_healthy_runs.py',
        'hooks/test_mixed_precision.py',
        'hooks/test_nan_skip',
        'hooks/test_vis_backends.py',
        'integrations/',
        'memory/',
        'nonfinite/',
        'oom/',
        'replay/',
        'resume/test_exact.py::test_stops',
        'rollback/',
        'step/',
    ),
)
_FIXTURES = dict(
    in_own_process='process', on_ranks='ranks', launch='process', tensors_on_device='device'
)


def add_to(item):
    from tests.support import zoo  # it imports mmengine, which must come after the device

    path = item.nodeid.partition('tests/')[2]
    names = {name for name, starts in _PATHS.items() if path.startswith(starts)}
    names |= {name for fixture, name in _FIXTURES.items() if fixture in item.fixturenames}
    model = item.callspec.params.get('model') if hasattr(item, 'callspec') else None
    if isinstance(model, str) and model in zoo.MODELS:
        names.add('toolbox')
    for name in names:
        item.add_marker(name)
    if 'ranks' in names:  # one worker keeps the processes
        item.add_marker(pytest.mark.xdist_group('ranks'))
