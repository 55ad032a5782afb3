"""Put one config through each check. Prints a JSON line for each config that it is given."""

from __future__ import annotations

import copy
import importlib
import json
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from typing import Any, Callable

import torch
from mmengine import Config

from benchmarks.sweep.narrowing import smaller
from benchmarks.sweep.targets import DATASETS, with_masks
from mmoom.utils.torch_private import BatchNorm
from tests.support import faults, runs, zoo
from tests.support.runs import ALL_HOOKS, Call, Run

BATCH, SIZE, CAP = 4, 96, 0.6


class Subject:
    def __init__(self, toolbox: str, pattern: str, folder: str) -> None:
        root = zoo.shipped_config(toolbox, '')
        self.path = min(root.glob(f'{pattern}*'), key=lambda path: (len(path.name), path.name))
        self.toolbox, self.folder = toolbox, folder
        self.config = Config.fromfile(self.path)
        self.dataset = dict(DATASETS[toolbox])
        if toolbox == 'mmdet' and 'mask' in repr(self.config.model).lower():
            self.dataset['transforms'] = [*self.dataset['transforms'], with_masks]
        importlib.import_module(f'{toolbox}.utils').register_all_modules(False)
        try:
            self._prepare(narrow=True)
        except Exception:  # its widths don't follow from the names of its keys
            self._prepare(narrow=False)

    def _prepare(self, narrow: bool) -> None:
        self.narrow = narrow
        self.model = smaller(self.config.model, narrow, self.toolbox == 'mmyolo')
        # mmpretrain's configs leave it to the Runner to hand this to the model.
        outside = self.config.get('data_preprocessor', {})
        preprocessor = self.model.setdefault('data_preprocessor', dict(outside))
        if self.toolbox == 'mmseg':
            preprocessor['size'] = (SIZE, SIZE)
        for augment in preprocessor.get('batch_augments') or ():
            if 'size' in augment:
                augment['size'] = (SIZE, SIZE)
        free = faults.Cap()
        stock = self.train([free])
        self.stock = stock.weights
        # No plan saves the gradients or the momentum, so the cap is on the rest.
        fixed = 2 * sum(4 * p.numel() for p in stock.model.parameters() if p.requires_grad)
        self.cap = fixed + CAP * (free.meter.peak - fixed)

    def train(self, hooks: list[Any], iters: int = 2, **dataset: Any) -> Run:
        run = runs.build(
            Config(dict(model=copy.deepcopy(self.model))).model,
            hooks,
            work_dir=self.folder,
            iters=iters,
            epochs=1,
            batch=BATCH,
            size=SIZE,
            dataset={**self.dataset, **dataset},
            # Without pretrained weights or warm-up, several models blow up in one plain step.
            optim=dict(clip_grad=dict(max_norm=10)),
            default_scope=self.toolbox,
            log_level='ERROR',
        )
        if self.toolbox == 'mmyolo':
            collate = importlib.import_module('mmyolo.datasets').yolov5_collate
            arguments = dict(self.config.train_dataloader.collate_fn)
            assert arguments.pop('type') == collate.__name__
            run.runner.train_dataloader.collate_fn = lambda batch: collate(batch, **arguments)
        run.runner.train()
        return run

    def healthy(self) -> str:
        weights = self.train(ALL_HOOKS).weights
        # `stock` ran under the meter, where torch differentiates a few operators another way.
        self.plain = self.train([]).weights if _distance(weights, self.stock) else self.stock
        return _compared(weights, self.plain)

    def nan(self) -> str:
        run = self.train(ALL_HOOKS, faults={1: 'nan'})
        if [event['iter'] for event in run.events('non_finite', 'skip')] != [1]:
            return 'FAILED: not skipped'
        return _compared(run.weights, self.train([faults.Omit({0})]).weights)

    def capped(self) -> str:
        run = self.train([*ALL_HOOKS, faults.Cap(self.cap)])
        plans = [event['plan'] for event in run.events('oom') if 'plan' in event]
        if run.events('oom', 'skip'):
            return 'sample skipped'
        if not plans:
            return 'FAILED: no rescue'
        if (parts := max(plan['parts'] for plan in plans)) > 1:
            return f'split in {parts}'
        if any(chunks > 1 for plan in plans for chunks in plan['recompute'].values()):
            return f'chunked, {_distance(run.weights, self.stock):.0e}'
        return f'recomputed, {_compared(run.weights, self.stock)}'

    def offloaded(self) -> str:
        forced = faults.Offloading()
        weights = self.train([forced]).weights
        return _compared(weights, self.plain) if forced.moved else 'FAILED: nothing was moved'

    def split(self) -> str:
        reference = self._gradient([])
        gradient = self._gradient([*ALL_HOOKS, faults.AtMost(BATCH // 2)])
        cosine = gradient @ reference / gradient.norm() / reference.norm()
        return f'{gradient.norm() / reference.norm():.2f}, {cosine:.3f}'

    def _gradient(self, hooks: list[Any]) -> torch.Tensor:
        gradients = []

        def watch(runner: Any) -> None:
            def keep(**_: Any) -> None:  # before clipping, which would hide the norm
                for p in runner.model.parameters():
                    gradients.append(torch.zeros_like(p) if p.grad is None else p.grad.clone())

            runner.optim_wrapper.step = keep

        def freeze(runner: Any) -> None:
            for module in runner.model.modules():
                if isinstance(module, BatchNorm):
                    module.eval()

        run = self.train([Call(before_train=watch, before_train_iter=freeze), *hooks], iters=1)
        assert not hooks or run.events('oom', 'split'), 'the batch was not split'
        return torch.cat([gradient.flatten() for gradient in gradients]).double()


def _distance(weights: dict[str, Any], reference: dict[str, Any]) -> float:
    gaps = [(weights[key].double() - value).abs().max() for key, value in reference.items()]
    return float(torch.stack(gaps).max())


def _compared(weights: dict[str, Any], reference: dict[str, Any]) -> str:
    distance = _distance(weights, reference)
    return 'identical' if distance == 0 else f'FAILED: {distance:.0e} apart'


def _outcome(check: Callable[[], str]) -> str:
    try:
        return check()
    except Exception as error:
        traceback.print_exc()
        return f'FAILED: {type(error).__name__}'


def row(toolbox: str, pattern: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        try:
            subject = Subject(toolbox, pattern, folder)
        except Exception as error:
            traceback.print_exc()
            return dict(config=pattern, healthy=f'FAILED without hooks: {type(error).__name__}')
        checks = (subject.healthy, subject.nan, subject.capped, subject.offloaded, subject.split)
        outcomes = {check.__name__: _outcome(check) for check in checks}
    return dict(config=subject.path.stem, width='narrow' if subject.narrow else 'full', **outcomes)


if __name__ == '__main__':
    for pattern in sys.argv[2:]:
        print(json.dumps(row(sys.argv[1], pattern)), flush=True)
