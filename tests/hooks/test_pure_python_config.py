"""The hooks as classes, in a config that inherits with `read_base`."""

import mmengine.config
import pytest
from mmengine import Config

pytestmark = pytest.mark.skipif(
    not hasattr(mmengine.config, 'read_base'), reason='this mmengine has no pure-Python configs'
)
HOOKS = ['NaNSkipHook', 'DivergenceHook', 'AutoBatchHook', 'MemoryLeakHook']
BASE = """
from mmengine.hooks import EMAHook

custom_hooks = [dict(type=EMAHook)]
"""
CONFIG = """
from mmengine.config import read_base

from mmoom import AutoBatchHook, DivergenceHook, MemoryLeakHook, NaNSkipHook

with read_base():
    from .base import *

custom_hooks += [
    dict(type=NaNSkipHook),
    dict(type=DivergenceHook),
    dict(type=AutoBatchHook),
    dict(type=MemoryLeakHook),
]
"""


@pytest.mark.parametrize('is_dumped', [False, True], ids=['as-written', 'as-the-run-saves-it'])
def test_the_hooks_join_those_of_the_base_and_guard_the_run(train, tmp_path, is_dumped):
    (tmp_path / 'base.py').write_text(BASE)
    (tmp_path / 'config.py').write_text(CONFIG)
    config = Config.fromfile(tmp_path / 'config.py')
    if is_dumped:
        config.dump(tmp_path / 'saved.py')
        config = Config.fromfile(tmp_path / 'saved.py')
    run = train('toy', config.custom_hooks, dataset=dict(faults={5: 'nan'}))
    assert {*HOOKS, 'EMAHook'} <= {type(hook).__name__ for hook in run.runner.hooks}
    assert [event['iter'] for event in run.events('non_finite', 'skip')] == [3]


def test_guard_hook_as_a_class(train, tmp_path):
    text = 'from mmoom import GuardHook\n\ncustom_hooks = [dict(type=GuardHook, max_share=0.4)]\n'
    (tmp_path / 'config.py').write_text(text)
    Config.fromfile(tmp_path / 'config.py').dump(tmp_path / 'saved.py')
    for name in ('config.py', 'saved.py'):
        run = train('toy', Config.fromfile(tmp_path / name).custom_hooks, iters=1)
        assert {*HOOKS, 'ResumeHook'} <= {type(hook).__name__ for hook in run.runner.hooks}
