"""Explain an out-of-memory error with what its text can't show."""

from __future__ import annotations

import io
import os
from dataclasses import replace

from torch import nn
from torch.optim import Optimizer

from mmoom.diagnose.allocator import Reading
from mmoom.diagnose.arithmetic import judge
from mmoom.diagnose.failure import Failure
from mmoom.diagnose.findings import Finding
from mmoom.diagnose.own_hooks import for_a_user_of
from mmoom.diagnose.places import SCATTER
from mmoom.diagnose.remedies import FREE_THE_DEVICE
from mmoom.diagnose.scan import Scan
from mmoom.memory.cuda import Gpu, read_gpus
from mmoom.utils.tensors import bytes_of
from mmoom.utils.units import format_bytes as size

_NO_USE = "A smaller batch won't help."


def explain_out_of_memory(
    error_text: str, model: nn.Module, optimizer: Optimizer | None, activations: dict[str, int]
) -> str:
    """A few lines: each cause with its best remedy, then who holds the memory.

    `activations` has the bytes that each module saved for backward, if they are known.
    """
    failure = Scan(io.StringIO(error_text)).failure
    findings = failure.findings()
    on_host = 'CPU' in failure.readings or any(item.cause == 'host-memory' for item in findings)
    gpus = [] if on_host else read_gpus(model, every_visible=failure.bare_error_place is SCATTER)
    if gpus and not failure.has_figures and not any(item.certain for item in findings):
        findings = _judge_fullest(gpus) or findings

    findings = [for_a_user_of(['AutoBatchHook'], item) for item in findings]
    lines = [' '.join([item.headline, *item.advice[:1]]) for item in findings]
    lines += _describe_model(model, optimizer, activations, failure)
    lines += [_describe_gpu(gpu) for gpu in gpus]
    return '\n'.join(lines)


def _judge_fullest(gpus: list[Gpu]) -> list[Finding]:
    """For an error with no figures. Empty if no GPU is full any more."""
    gpu = min(gpus, key=lambda gpu: gpu.free or 0)
    if gpu.total is None or gpu.free is None:
        reason = f'GPU {gpu.number} is too full even to start CUDA on it. {_NO_USE}'
        return [Finding('other-process', reason, FREE_THE_DEVICE, certain=True)]
    others = dict(gpu.processes)
    own = others.pop(os.getpid(), None)
    reading = Reading(
        f'GPU {gpu.number}',
        total=gpu.total,
        free=gpu.free,
        # The failed step's tensors are freed by now, but their blocks are still reserved.
        allocated=gpu.reserved,
        reserved=gpu.reserved,
        own=own,
        processes=tuple(others.items()),
    )
    found = [item for item in judge(reading) if item.cause]
    if found and found[0].cause == 'other-process':
        return [replace(found[0], reason=f'GPU {gpu.number} is full. {found[0].reason} {_NO_USE}')]
    return found


def _describe_model(
    model: nn.Module, optimizer: Optimizer | None, activations: dict[str, int], failure: Failure
) -> list[str]:
    parameters = list(model.parameters())
    weights = bytes_of([*parameters, *model.buffers()])
    gradients = bytes_of([parameter.grad for parameter in parameters])
    state = 0 if optimizer is None else bytes_of(optimizer.state)
    fixed = weights + gradients + state
    line = (
        f'Weights take {size(weights)}, gradients {size(gradients)} and optimizer state '
        f'{size(state)}.'
    )
    limits = [
        limit
        for reading, _ in failure.readings.values()
        for limit in (reading.allowed, reading.total)
        if limit
    ]
    if limits and fixed > 0.8 * min(limits):
        line += (
            f' Together that is {fixed / min(limits):.0%} of the {size(min(limits))} available, '
            'whatever the batch: freeze layers or use a lighter optimizer.'
        )
    largest = sorted(activations.items(), key=lambda item: -item[1])[:3]
    largest = [(name, saved) for name, saved in largest if saved > largest[0][1] / 100]
    named = ', '.join(f'{name or "the model itself"} {size(saved)}' for name, saved in largest)
    return [line, f'Most saved activations: {named}.'] if largest else [line]


def _describe_gpu(gpu: Gpu) -> str:
    room = 'no room for a CUDA context'
    if gpu.total is not None and gpu.free is not None:
        room = f'{size(gpu.free)} free of {size(gpu.total)}'
    line = (
        f'GPU {gpu.number} now: {room}; this process has {size(gpu.allocated)} allocated and '
        f'{size(gpu.reserved)} reserved'
    )
    others = [(use, pid) for pid, use in gpu.processes.items() if pid != os.getpid()]
    listed = [f'process {pid} has {size(use)}' for use, pid in sorted(others, reverse=True)[:3]]
    if listed and os.getpid() not in gpu.processes:  # a container has process ids of its own
        listed[-1] += ' (one of these may be this process)'
    return '; '.join([line, *listed]) + '.'
