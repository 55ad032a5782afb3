"""Carry file names through collate functions that drop them, as `yolov5_collate` does."""

from __future__ import annotations

import re
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable, Sequence

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler, default_collate, pseudo_collate
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmoom.integrations.mmengine.private import rewind
from mmoom.utils.patching import patched
from mmoom.utils.torch_private import stop_workers

_KEY = 'mmoom_metainfo'
_MIXING = re.compile('Mosaic|MixUp|CopyPaste', re.IGNORECASE)


def _collate_with_names(collate: Callable[[Any], Any], samples: Sequence[Any]) -> Any:
    batch = collate(samples)
    if isinstance(batch, dict) and isinstance(batch.get('data_samples'), dict):
        elements = [s.get('data_samples') if isinstance(s, dict) else None for s in samples]
        paths = [getattr(element, 'img_path', None) for element in elements]
        # Not a list or a dict, so that memory pinning and casting leave it unchanged.
        batch[_KEY] = SimpleNamespace(metainfo=[dict(img_path=path) for path in paths])
    return batch


def carry_names(runner: Runner, cleanup: ExitStack) -> None:
    loader, loop = runner.train_dataloader, runner.train_loop
    if not isinstance(loader, DataLoader):
        return
    if getattr(loader.collate_fn, 'func', loader.collate_fn) in (pseudo_collate, default_collate):
        return
    is_running = hasattr(loop, 'dataloader_iterator')
    if is_running and type(loader.sampler) not in (DefaultSampler, InfiniteSampler):
        return  # starting it again could change the order of the samples
    collate = partial(_collate_with_names, loader.collate_fn)
    cleanup.enter_context(patched(loader, 'collate_fn', collate))
    if is_running:  # the iteration-based loop starts its workers before any hook is called
        if isinstance(loader.sampler, InfiniteSampler):
            rewind(loader.sampler)
        stop_workers(loader)
        with torch.random.fork_rng(devices=[]):  # a new iterator draws a seed
            loop.dataloader_iterator = type(loop.dataloader_iterator)(loader)


def take_metainfo(batch: Any) -> list[dict[str, Any]] | None:
    """Remove what `carry_names` added, before the model sees the batch."""
    added = batch.pop(_KEY, None) if isinstance(batch, dict) else None
    return None if added is None else added.metainfo


def mixes_images(dataset: Any) -> bool:
    transforms = getattr(getattr(dataset, 'pipeline', None), 'transforms', ())
    if any(_MIXING.search(type(transform).__name__) for transform in transforms):
        return True
    inner = [getattr(dataset, 'dataset', None), *getattr(dataset, 'datasets', ())]
    return any(mixes_images(one) for one in inner if one is not None)
