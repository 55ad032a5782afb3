"""The two documented ways to add the hooks to a config whose base has hooks of its own."""

import re

import pytest

from tests.end_to_end.launch import ROOT, launch, voc_loader
from tests.support import zoo
from tools.demokit.shapes import COLOURS, draw_set

CFG_OPTIONS = ('--cfg-options', 'default_hooks.guard.type=mmoom.GuardHook')
WAYS = dict(
    example_config=(str(ROOT / 'configs' / 'rtmdet_tiny_mmoom.py'), ()),
    cfg_options=('mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py', CFG_OPTIONS),
)


@pytest.mark.parametrize(
    'way', ['example_config', pytest.param('cfg_options', marks=pytest.mark.quick)]
)
def test_a_fresh_process_finds_the_prefixed_hooks_and_keeps_rtmdets_own(way, tmp_path):
    base, arguments = WAYS[way]
    model = zoo.narrowed('rtmdet', {'backbone.init_cfg': None})[1].to_dict()
    draw_set(tmp_path / 'shapes', train=4, val=0)
    loader = voc_loader(tmp_path / 'shapes', 'train', COLOURS, batch=2, side=64)
    settings = dict(
        _base_=base,
        model=model,
        train_dataloader=dict(loader, _delete_=True),
        train_cfg=dict(max_epochs=1),
        **dict.fromkeys(('val_cfg', 'val_dataloader', 'val_evaluator')),
    )
    config = tmp_path / 'on_shapes.py'
    config.write_text(''.join(f'{name} = {value!r}\n' for name, value in settings.items()))

    run = launch(config, tmp_path / 'run', *arguments).succeeded()

    hooks = re.findall(r'^\(\w+ *\) (\w+Hook) *$', run.log, re.MULTILINE)
    assert {'GuardHook', 'EMAHook', 'PipelineSwitchHook'} <= set(hooks)
    assert run.checkpoint['ema_state_dict']['steps'] == 2
    assert len(run.events('loss', 'sample')) == len(run.events('memory', 'sample')) == 2
