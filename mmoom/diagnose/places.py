"""Use the traceback of an out-of-memory error to tell what the program was doing."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mmoom.diagnose.arithmetic import FREE_THE_DEVICE
from mmoom.diagnose.findings import Finding
from mmoom.diagnose.text import squeeze


@dataclass(frozen=True)
class Place:
    """`advice` replaces the usual advice for too many tensors, which would not help here."""

    doing: str
    frames: tuple[str, ...]
    advice: tuple[str, ...] = ()
    before_the_model_runs: bool = False


SCATTER = Place(
    'DataParallel was copying the input to its GPUs',
    ('scatter_gather.py', '_C._scatter(', 'self.scatter(inputs', 'comm.scatter('),
    before_the_model_runs=True,
)
PINNING = Place('pinning host memory', ('pin_memory.py', '.pin_memory(', 'pin memory thread'))

# The first match is used, so the more specific places come first.
_PLACES = (
    SCATTER,
    PINNING,
    Place('starting CUDA', ('_lazy_init', 'set_device(', 'mem_get_info'), (), True),
    Place(
        'loading a checkpoint',
        ('serialization.py', 'torch.load('),
        ("Load it with map_location='cpu'. A smaller batch won't help.",),
        before_the_model_runs=True,
    ),
    Place(
        'moving the model to the device',
        ('module._apply(fn', 'self._apply(convert'),
        ("Load the weights in half precision, or shard them. A smaller batch won't help.",),
        before_the_model_runs=True,
    ),
    Place(
        'the optimizer was updating the weights',
        ('_init_group', "state['exp_avg", 'state["exp_avg', '_tensor_adam', '_tensor_sgd'),
        (
            'Pass foreach=False to the optimizer, which then needs less scratch memory.',
            "Freeze layers, or use a sharded or 8-bit optimizer. The batch doesn't size its state.",
        ),
    ),
    Place(
        'assigning boxes to targets',
        ('iou2d_calculator.py', 'bbox_overlaps', '_assigner.py'),
        (
            "Memory here grows with one image's boxes times its priors: cap the boxes per image, "
            "or set MaxIoUAssigner's gpu_assign_thr.",
            'AutoBatchHook makes room for such a batch, and names the image if it has to skip it.',
        ),
    ),
    Place(
        'evaluating',
        ('in val_step', 'in test_step', 'in validat', 'in evaluat', 'in single_gpu_test'),
        (
            'Evaluate under torch.no_grad(), and move the results that you keep to the CPU.',
            'Lower the evaluation batch or image size. If a batch of 1 fails too, split what is '
            'computed all at once, such as class prompts or masks.',
        ),
    ),
)
_FRAMES = [(place, [squeeze(frame) for frame in place.frames]) for place in _PLACES]


def place_of(before: str) -> Place | None:
    traceback = squeeze(before).rpartition(b'mostrecentcalllast')[2]
    if b'pinmemorythread' in squeeze(before):  # printed above the traceback, not in it
        return PINNING
    return next((place for place, frames in _FRAMES if any(f in traceback for f in frames)), None)


def at_place(finding: Finding, place: Place | None) -> Finding:
    if place is None or finding.cause != 'batch-too-large':
        return finding
    reason = f'{finding.reason} It happened while {place.doing}.'
    return replace(finding, reason=reason, advice=place.advice or finding.advice)


def judge_bare_error(place: Place | None) -> Finding:
    """For an error from CUDA itself. The allocator's own errors include numbers."""
    if place is PINNING:
        advice = ('Set pin_memory=False, or lower num_workers and prefetch_factor.',)
        return Finding('host-memory', f'CUDA ran out while {place.doing}, not GPU memory.', advice)
    if place is not None and place.before_the_model_runs:
        reason = (
            f'CUDA itself found no room while {place.doing}, so a GPU was full before the model '
            "ran on it. A smaller batch won't help."
        )
        if place is SCATTER:
            reason += ' DataParallel uses every visible GPU unless it is given device_ids.'
        return Finding('other-process', reason, FREE_THE_DEVICE)
    reason = (
        'CUDA itself found no room, and gave no figures. That usually means a GPU that was '
        "already full, where a smaller batch won't help."
    )
    otherwise = 'If nvidia-smi shows only this process, it filled the GPU itself: lower the batch.'
    return Finding('other-process', reason, (*FREE_THE_DEVICE, otherwise))
