"""DivergenceHook on the BCCD set: runs that diverge, and false alarms in healthy runs.

python3 -m benchmarks divergence FOLDER [rates] [alarms] [--steps N]
"""

from __future__ import annotations

import statistics
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from typing import Any, Iterator

import torch
from mmengine.hooks import Hook

from benchmarks.step_times import steady_the_cpu
from tests.support import runs

_SGD = dict(type='SGD', momentum=0.9, weight_decay=1e-4)
HEALTHY = dict(
    rtmdet=dict(optimizer=dict(type='AdamW', lr=0.002)),
    yolox=dict(optimizer=dict(_SGD, lr=0.002)),
    detr=dict(optimizer=dict(type='AdamW', lr=3e-4), clip_grad=dict(max_norm=0.1)),
    retinanet=dict(optimizer=dict(_SGD, lr=0.003)),
    faster_rcnn=dict(optimizer=dict(_SGD, lr=0.005)),
)


class Readings(Hook):
    """Each update's loss, and its gradients' norm before clipping."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.norms: list[float] = []
        self._norm = 0.0

    def before_train(self, runner: Any) -> None:
        wrapper, step = runner.optim_wrapper, runner.optim_wrapper.step

        def measured_step() -> None:
            norms = [p.grad.norm() for p in runner.model.parameters() if p.grad is not None]
            self._norm = float(torch.stack(norms).norm())  # a trial update comes here too
            step()

        wrapper.step = measured_step

    def after_train_iter(self, runner: Any, outputs: Any, **_: Any) -> None:
        if outputs:
            self.losses.append(float(outputs['loss']))
            self.norms.append(self._norm)


class Upsets(Hook):
    """What healthy runs go through: batches with no boxes, and a late change of the pipeline."""

    def before_train_iter(self, runner: Any, data_batch: Any, **_: Any) -> None:
        if runner.iter % 97 == 96:
            for sample in data_batch['data_samples']:
                sample.gt_instances = sample.gt_instances[:0]
        if runner.iter == runner.max_iters * 9 // 10:
            runner.train_dataloader.dataset.pipeline.transforms[2].scale = (160, 160)
            for module in runner.model.modules():
                if hasattr(module, 'use_l1'):  # as YOLOX's hook does
                    module.use_l1 = True


def train(folder: Path, model: str, hooks: list[Any], shuffle: bool, **settings: Any) -> Any:
    pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations'),
        dict(type='Resize', scale=(96, 96)),
        dict(type='RandomFlip', prob=0.5 * shuffle),
        dict(type='PackDetInputs'),
    ]
    dataset = dict(
        type='XMLDataset',
        metainfo=dict(classes=('RBC', 'WBC', 'Platelets')),
        data_root=str(folder),
        data_prefix=dict(sub_data_root=''),
        ann_file=f'ImageSets/Main/{"trainval" if shuffle else "test"}.txt',
        filter_cfg=dict(bbox_min_size=2),
        pipeline=pipeline,
    )
    loader = dict(
        batch_size=2, sampler=dict(type='InfiniteSampler', shuffle=shuffle), dataset=dataset
    )
    readings = Readings()
    with tempfile.TemporaryDirectory() as work_dir:
        run = runs.train(
            model,
            [*hooks, readings],
            work_dir=work_dir,
            train_dataloader=loader,
            log_level='ERROR',
            default_hooks=dict(checkpoint=None, logger=None),
            **settings,
        )
        return readings, [e for e in run.events('divergence') if e['action'] != 'summary']


def rates(folder: Path, steps: int) -> Iterator[str]:
    yield '| Learning rate | Stock | With the hook | Spikes | Rewinds | The rate at the end |'
    yield '|---' * 6 + '|'
    wide = {'roi_head.bbox_head.fc_out_channels': 64, 'train_cfg.rpn_proposal.max_per_img': 100}
    for rate in (0.01, 0.3, 1, 2):
        settings = dict(iters=200, optim=dict(optimizer=dict(type='SGD', lr=rate, momentum=0.9)))
        (stock, _), (guarded, events) = (
            train(folder, 'faster_rcnn', hooks, False, changes=wide, **settings)
            for hooks in ([], [runs.DIVERGENCE])
        )
        losses = [f'{statistics.fmean(one.losses[-20:]):.3g}' for one in (stock, guarded)]
        rewinds = [event for event in events if event['action'] == 'rewind']
        last = rate * (rewinds[-1]['lr_scale'] if rewinds else 1)
        counts = f'{len(events) - len(rewinds)} | {len(rewinds)}'
        yield f'| {rate} | {" | ".join(losses)} | {counts} | {last:.3g} |'


def olmo_core_skips(readings: Readings) -> int:
    """Its defaults: 6 standard deviations from the mean of 128 steps, from the 64th on."""
    series = torch.tensor([readings.losses, readings.norms], dtype=torch.float64)
    skips = 0
    for at in range(63, series.shape[1]):
        deviation, mean = torch.std_mean(series[:, max(0, at - 128) : at], dim=1)
        skips += bool((series[:, at] - mean > 6 * deviation).any())
    return skips


def largest_ratio(values: list[float]) -> float:
    usual = (statistics.median(values[max(0, at - 50) : at]) for at in range(10, len(values)))
    return max(value / median for value, median in zip(values[10:], usual))


def alarms(folder: Path, steps: int) -> Iterator[str]:
    yield (
        '| Model | Steps | Loss, first and last | Largest loss | Largest gradient | mmoom | '
        "OLMo-core's rule |\n" + '|---' * 7 + '|'
    )
    warm_up = [dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=200)]
    for model, optim in HEALTHY.items():
        changes = {'data_preprocessor.batch_augments': None}
        settings = dict(iters=steps, optim=optim, param_scheduler=warm_up, changes=changes)
        readings, events = train(folder, model, [runs.DIVERGENCE, Upsets()], True, **settings)
        losses = readings.losses
        ends = ' and '.join(
            f'{statistics.median(part):.3g}' for part in (losses[:20], losses[-20:])
        )
        ratios = ' | '.join(f'{largest_ratio(one):.1f}x' for one in (losses, readings.norms))
        counts = f'{len(events)} | {olmo_core_skips(readings)}'
        yield f'| {model} | {len(losses):,} | {ends} | {ratios} | {counts} |'
        yield from (f'| | {event["message"]} |' for event in events[:5])


def main() -> None:
    groups = dict(rates=rates, alarms=alarms)
    parser = ArgumentParser(prog='python3 -m benchmarks divergence', description=__doc__)
    parser.add_argument('folder', type=Path, help='the BCCD set, in the layout of Pascal VOC')
    parser.add_argument('groups', nargs='*', help='rates, alarms or both')
    parser.add_argument('--steps', type=int, default=4000, help='of each healthy run')
    args = parser.parse_args()
    if set(args.groups) - set(groups) or args.steps < 100:
        parser.error('choose from rates and alarms, and at least 100 steps')
    steady_the_cpu()
    for name in args.groups or groups:
        for line in groups[name](args.folder, args.steps):
            print(line, flush=True)
        print()


if __name__ == '__main__':
    main()
