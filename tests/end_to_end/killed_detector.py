"""A detector that is killed in mmdet's own train.py, beside one that isn't."""

import torch

from tests.end_to_end.launch import PREFIXED_HOOKS, launch, one_epoch, voc_loader
from tests.support.resumable import events_in
from tests.support.runs import assert_same

_SIDE, _BATCH = 128, 2


def assert_kills_change_nothing(model, data, classes, batches, folder):
    """Three epochs. SIGTERM comes in the first, and SIGKILL after YOLOX's switch in the second."""
    config = _config(model, data, classes, batches)
    stock = launch(config, folder / 'stock').succeeded()
    config['custom_hooks'] += [*PREFIXED_HOOKS, dict(type='mmoom.ResumeHook')]
    kills = ['SIGTERM 3', f'SIGKILL {2 * batches + 2}', '']
    runs = [launch(config, folder / 'killed', '--resume', environment=dict(KILL=k)) for k in kills]
    assert [run.status for run in runs] == [143, -9, 0], runs[-1].output[-3000:]
    resumes = events_in(folder / 'killed', 'resume')
    assert [event['action'] for event in resumes] == ['exact'] * 2, resumes
    expected, actual = (
        torch.load(run.work_dir / 'epoch_3.pth', map_location='cpu', weights_only=False)
        for run in (stock, runs[-1])
    )
    for part in ('state_dict', 'ema_state_dict'):
        assert_same(actual[part], expected[part])
    best = [[file.name for file in run.work_dir.glob('best_*')] for run in (stock, runs[-1])]
    assert best[0] and best[1] == best[0]


def _config(model, data, classes, batches):
    train, val = (voc_loader(data, 'train', classes, batch=_BATCH, side=_SIDE) for _ in range(2))
    train['dataset']['indices'], val['dataset']['indices'] = batches * _BATCH, 2 * _BATCH
    val['dataset']['test_mode'], val['sampler']['shuffle'] = True, False
    del val['dataset']['pipeline'][3]
    for loader in (train, val):
        loader['dataset']['pipeline'].insert(-1, dict(type='Pad', size=(_SIDE, _SIDE)))
        loader.update(num_workers=2, persistent_workers=True)
    hooks = [dict(type='EMAHook', momentum=0.1, update_buffers=True), dict(type='KillerHook')]
    if model == 'yolox':
        records, pipeline = train['dataset'], train['dataset']['pipeline']
        mixing = [
            dict(type='Mosaic', img_scale=(_SIDE, _SIDE)),
            dict(type='RandomAffine', border=(-_SIDE // 2, -_SIDE // 2)),
            dict(type='MixUp', img_scale=(_SIDE, _SIDE)),
            dict(type='YOLOXHSVRandomAug'),
        ]
        records['pipeline'], later = pipeline[:2], [*mixing, *pipeline[2:]]
        train['dataset'] = dict(type='MultiImageMixDataset', dataset=records, pipeline=later)
        hooks += [dict(type='YOLOXModeSwitchHook', num_last_epochs=1, priority=48)]
    else:
        train['batch_sampler'] = dict(type='AspectRatioBatchSampler')
    config = one_epoch(model, train, [])
    config['optim_wrapper']['accumulative_counts'] = 2
    config['default_hooks']['checkpoint'] = dict(
        type='CheckpointHook', interval=1, save_best='auto'
    )
    return dict(
        config,
        custom_imports=dict(imports=['killer']),
        custom_hooks=hooks,
        train_cfg=dict(by_epoch=True, max_epochs=3),
        val_dataloader=val,
        val_cfg={},
        val_evaluator=dict(type='VOCMetric'),
    )
