"""The markers that a test gets from its folder, fixtures and parameters. See pyproject.toml."""

import pytest

# A test outside these folders needs no entry: it then runs on more stacks, or only on the CPU.
_FOLDERS = dict(
    process=('end_to_end/',),
    text=('diagnose/', 'commands/report/', 'commands/check/', 'tools/', 'test_layout.py'),
    mmengine=('integrations/mmengine/', 'hooks/test_healthy_runs.py', 'commands/fit/'),
    device=(
        *('step/', 'rollback/', 'batch/', 'memory/', 'distributed/', 'integrations/pytorch/'),
        *('nonfinite/', 'oom/', 'divergence/', 'replay/', 'commands/replay/', 'hooks/'),
    ),
)
_FIXTURES = dict(in_own_process='process', on_ranks='ranks', tensors_on_device='device')


def add_to(item):
    from tests.support import zoo  # it imports mmengine, which must come after the device

    path = item.nodeid.partition('tests/')[2]
    names = {name for name, folders in _FOLDERS.items() if path.startswith(folders)}
    names |= {name for fixture, name in _FIXTURES.items() if fixture in item.fixturenames}
    model = item.callspec.params.get('model') if hasattr(item, 'callspec') else None
    if isinstance(model, str) and model in zoo.MODELS:
        names.add('toolbox')
    for name in names:
        item.add_marker(name)
    if 'ranks' in names:  # one worker keeps the processes
        item.add_marker(pytest.mark.xdist_group('ranks'))
