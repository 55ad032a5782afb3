from pathlib import Path

import pytest
from mmengine import Config
from mmengine.registry import HOOKS

from tests.support import zoo

CONFIGS = Path(__file__).parent.parent / 'configs'


@pytest.mark.parametrize('path', sorted(CONFIGS.glob('*_mmoom.py')), ids=lambda path: path.stem)
def test_each_example_adds_guard_hook_to_those_of_its_base(path):
    toolbox, name = path.read_text().split("_base_ = '")[1].split("'")[0].split('::')
    base = Config.fromfile(zoo.shipped_config(toolbox, name)).get('custom_hooks', [])
    hooks = Config.fromfile(path).custom_hooks
    kept, ours = hooks[:-1], hooks[-1:]
    assert [hook['type'] for hook in kept] == [hook['type'] for hook in base]
    built = [type(HOOKS.build(hook)).__name__ for hook in ours]
    assert built == ['GuardHook']
