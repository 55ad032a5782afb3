"""Measure a prepared Runner: its limit, its heaviest samples, and its largest batch."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Callable

import torch
from mmengine import Config
from mmengine.dataset import Compose
from mmengine.runner import Runner

from mmoom.commands.config import hooks_of
from mmoom.commands.fit.batch_and_lr import BatchAndLR
from mmoom.commands.fit.exact_batch import ExactBatch, largest_exact
from mmoom.commands.fit.heaviest_samples import Survey
from mmoom.commands.fit.trial import Context, Trials
from mmoom.memory.budget import CudaBudget
from mmoom.memory.host_limits import HostLimits
from mmoom.memory.process import footprint
from mmoom.utils.models import device_of
from mmoom.utils.patching import patched
from mmoom.utils.torch_private import BatchNorm
from mmoom.utils.units import format_bytes

# A margin: other batches have other positive samples, and CUDA memory fragments in a long run.
_USABLE = 0.98
_USABLE_ON_CUDA = 0.95
# The CPU measurement misses kernels' temporary buffers and memory cached by the C allocator.
_HOST_SHARE = 0.5
_NCCL_BUFFERS = 512 * 2**20
_LARGEST_BATCH = 4096
# A trial costs several steps, so the search stops at this relative precision.
_RESOLUTION = 0.03
# The limit is checked after an operator allocates, so a trial must stay near a size that fitted.
_MAX_GROWTH = 4


@dataclass
class Measurement:
    largest: int
    most: int  # the search tries no larger batch
    peak: int
    limit: int
    limit_name: str
    survey: Survey
    dataset_size: int
    loss_is_summed: bool
    has_live_batch_norm: bool
    exact: ExactBatch | None


def measure(runner: Runner, config: Config, setup: BatchAndLR, limit: int | None) -> Measurement:
    dataset_size = len(runner.train_dataloader.dataset)
    if not dataset_size:
        raise ValueError('the training set is empty.')
    print('Looking for the heaviest samples.')
    survey = _survey(runner, config)
    device = device_of(runner.model)
    limit, limit_name = _limit(device, limit, setup.gpus > 1)
    usable = int(limit * (_USABLE_ON_CUDA if device.type == 'cuda' else _USABLE))
    trials = Trials(runner, usable, setup.gpus > 1)
    peaks: dict[int, int | None] = {}

    most = max(min(dataset_size // setup.gpus, _LARGEST_BATCH), setup.per_update)

    def search(rescue: Context = nullcontext) -> int:
        def peak_of(size: int) -> int | None:
            peak = peaks[size] = trials.peak(survey.batches(size), size < setup.per_update, rescue)
            print(f'Batch {size}: {"out of memory" if peak is None else format_bytes(peak)}.')
            return peak

        return largest_fitting(peak_of, usable, most)

    largest = search()
    if not largest:
        raise ValueError(
            f'not even one sample fits in {format_bytes(limit)} ({limit_name}). Use smaller '
            'images or a smaller model, or AutoBatchHook, which recomputes activations. The last '
            f'error was: {trials.last_error}'
        )
    crowded = max(survey.extremes(), key=lambda draw: draw.weight.instances)
    peak, exact = peaks[largest] or 0, None
    if largest < most:
        print('Now with the rescue that saves the most and keeps the weights.')
        exact = largest_exact(runner.model, trials, next(iter(survey.batches(2))), search, largest)
    return Measurement(
        largest,
        most,
        peak,
        limit,
        limit_name,
        survey,
        dataset_size,
        setup.follows_gradient_scale and trials.loss_is_summed(crowded.sample),
        any(isinstance(m, BatchNorm) and m.training for m in runner.model.modules()),
        exact,
    )


def largest_fitting(peak_of: Callable[[int], int | None], limit: int, most: int) -> int:
    """`peak_of` returns None for a size that doesn't fit. Returns a size that was tried, or 0."""
    peaks: dict[int, int] = {}
    fits, fails = 0, most + 1
    size = min(2, most)  # BatchNorm may refuse a single sample
    while True:
        peak = peak_of(size)
        if peak is None:
            fails = size
        else:
            fits, peaks[size] = size, peak
        step = max(1, int(fits * _RESOLUTION))
        if fails - fits <= (step if fails <= most else 1):
            return fits
        size = min(max(_extrapolate(peaks, limit), fits + step), most)
        if size >= fails:
            size = (fits + fails) // 2


def _extrapolate(peaks: dict[int, int], limit: int) -> int:
    if len(peaks) < 2:
        return 2 * max(peaks, default=0)
    small, large = sorted(peaks)[-2:]
    per_sample = max(peaks[large] - peaks[small], 1) / (large - small)
    return min(large + int((limit - peaks[large]) / per_sample), large * _MAX_GROWTH)


def _survey(runner: Runner, config: Config) -> Survey:
    loader = runner.train_dataloader
    survey = Survey(by_orientation='AspectRatio' in type(loader.batch_sampler).__name__)
    survey.look_through(loader.dataset)
    for hook in hooks_of(config):
        if 'switch_pipeline' in hook and hasattr(loader.dataset, 'pipeline'):
            with patched(loader.dataset, 'pipeline', Compose(hook['switch_pipeline'])):
                survey.look_through(loader.dataset)
    return survey


def _limit(device: torch.device, asked: int | None, distributed: bool) -> tuple[int, str]:
    if device.type == 'cuda':
        offered = CudaBudget(device, None).capacity() - (_NCCL_BUFFERS if distributed else 0)
        name = f'what is free on {device}'
    else:
        room = HostLimits().tightest(footprint())
        offered, name = int(room.free * _HOST_SHARE), f'half of what is free of {room.limit}'
    return (offered, name) if asked is None or offered < asked else (asked, 'the memory limit')
