"""Tell what the program was doing when memory ran out, and advise for that place."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from mmoom.diagnose.findings import Finding
from mmoom.diagnose.remedies import FREE_THE_DEVICE, MORE_RAM, USE_LESS, USE_LESS_RAM
from mmoom.diagnose.text import squeeze


@dataclass(frozen=True)
class Place:
    """`advice` and `host_advice` replace the advice for a training step, which wouldn't help here.

    frames: any of them in the traceback shows the place.
    progress: a pattern for squeezed log lines that show it, where there is no traceback.
    """

    doing: str
    frames: tuple[str, ...]
    advice: tuple[str, ...] = ()
    host_advice: tuple[str, ...] = ()
    progress: bytes = b''
    before_the_model_runs: bool = False


_KEEP_FEWER_RESULTS = (
    "Every image's predictions are kept until the evaluation ends. Keep fewer results (a lower "
    'max_per_img, a higher score_thr, masks as RLE), or let the metric keep only counts.',
    'Evaluate a part of the set at a time, as with val_dataloader.dataset.indices=1000.',
    'Add MemoryLeakHook: it names the results that pile up, before the run dies.',
    MORE_RAM,
)
_EVALUATE_WITH_THE_HOOK = (
    "Add AutoBatchHook: it splits an evaluation batch, and runs a sample that doesn't fit alone on "
    'the CPU.'
)
_EVALUATE_LESS_AT_ONCE = (
    'Lower the evaluation batch or image size. If a batch of 1 fails too, split what is computed '
    "all at once, such as class prompts or masks, or use mmseg's test_cfg mode='slide'."
)

SCATTER = Place(
    'DataParallel was copying the input to its GPUs',
    ('scatter_gather.py', '_C._scatter(', 'self.scatter(inputs', 'comm.scatter('),
    before_the_model_runs=True,
)
PINNING = Place('pinning host memory', ('pin_memory.py', '.pin_memory(', 'pin memory thread'))
METRIC = Place(
    'computing a metric',
    (
        *('evaluator.process(', 'metric.process(', 'evaluator.evaluate(', 'compute_metrics'),
        *('evaluator.update(', 'metric.update(', 'dataset.evaluate(', 'in pre_eval'),
        *('torchmetrics', 'cocoeval.py', 'mmoom: The metric', 'TrainingStopped: The metric'),
    ),
    (
        'Give the metric its tensors on the CPU, and compare masks in chunks.',
        'Add AutoBatchHook: it runs a metric that ran out of memory again on the CPU.',
        'If it fails late in the evaluation, results pile up: keep counts, not predictions.',
    ),
    _KEEP_FEWER_RESULTS,
    progress=rb'evaluating(?:bbox|segm|keypoints)|loadingandpreparingresults|runningperimageeval',
)

# The first match is used, so the more specific places come first.
_PLACES = (
    SCATTER,
    PINNING,
    Place(
        'starting CUDA', ('_lazy_init', 'set_device(', 'mem_get_info'), before_the_model_runs=True
    ),
    Place(
        'loading a sample',
        ('_utils/fetch.py', '_utils\\fetch.py', 'self.dataset[idx]', 'base_dataset.py'),
        ('Keep the dataset and its transforms on the CPU: each worker takes GPU memory.',),
        ('`mmoom check CONFIG` names the largest and the most crowded images.', *USE_LESS_RAM),
    ),
    Place(
        'saving a checkpoint',
        ('torch.save(', 'in save_checkpoint', 'in _save_checkpoint', 'while saving a checkpoint'),
        ("Move the state to the CPU before it is saved. A smaller batch won't help.",),
        (
            'A checkpoint is copied to RAM before it is written. Give CheckpointHook '
            'save_optimizer=False if you need not resume.',
            'Add AutoBatchHook: it writes one tensor at a time, and keeps the last checkpoint.',
            MORE_RAM,
        ),
    ),
    Place(
        'loading a checkpoint',
        (
            *('serialization.py', 'torch.load(', 'in load_checkpoint', 'in load_state_dict'),
            *('in load_or_resume', 'while loading the checkpoint'),
        ),
        (
            "Load it with map_location='cpu'. A smaller batch won't help.",
            "Add AutoBatchHook: with it, MMEngine's --resume does that when the GPU is too full.",
        ),
        ('Each process reads the whole file: start fewer on this machine.', MORE_RAM),
        progress=rb'loadscheckpointby',
        before_the_model_runs=True,
    ),
    Place(
        'reading the annotations',
        ('in load_data_list', 'in load_annotations', 'in _serialize_data'),
        host_advice=(
            'Each process reads the whole annotation file: start fewer on this machine, or split '
            'the file.',
            MORE_RAM,
        ),
        progress=rb'loadingannotationsintomemory\.{3}(?!done)',
    ),
    Place(
        'moving the model to the device',
        ('module._apply(fn', 'self._apply(convert'),
        ("Load the weights in half precision, or shard them. A smaller batch won't help.",),
        before_the_model_runs=True,
    ),
    Place(
        'the optimizer was updating the weights',
        (
            *('_init_group', "state['exp_avg", 'state["exp_avg', '_tensor_adam', '_tensor_sgd'),
            "in the optimizer's step",
        ),
        (
            'Pass foreach=False to the optimizer, which then needs less scratch memory.',
            "Freeze layers, or use a sharded or 8-bit optimizer. The batch doesn't size its state.",
        ),
    ),
    Place(
        "gathering the ranks' results",
        ('in collect_results', 'in all_gather_object'),
        (
            "Move the results to the CPU before they are gathered: collect_device='cpu' in an "
            'MMEngine metric.',
        ),
        _KEEP_FEWER_RESULTS,
    ),
    METRIC,
    Place(
        'assigning boxes to targets',
        ('iou2d_calculator.py', 'bbox_overlaps', '_assigner.py', 'get_assignments', 'utils/tal.py'),
        (
            "Memory here grows with one image's boxes times its priors: cap the boxes per image, "
            "or set MaxIoUAssigner's gpu_assign_thr.",
            'Add AutoBatchHook: it runs the assigner on the CPU for such an image, with the same '
            'result.',
            '`mmoom check CONFIG` names the most crowded images.',
        ),
    ),
    # Assigners take their IoU from files with such names too.
    replace(METRIC, frames=('metric.py', 'metrics.py')),
    Place(
        "resizing predicted masks to the image's own size",
        ('_do_paste_mask', 'paste_masks_in_image', 'postprocess_result', 'instance_postprocess'),
        (
            "Memory here grows with the original image's pixels times the masks or classes, "
            'whatever Resize says: shrink the largest images, or lower max_per_img.',
            _EVALUATE_WITH_THE_HOOK,
        ),
        _KEEP_FEWER_RESULTS,
    ),
    # These loops have gradients off already.
    Place(
        'evaluating',
        (
            *('in val_step', 'in test_step', 'in validation_step', 'in prediction_step'),
            *('in single_gpu_test', 'in multi_gpu_test', 'in forward_test', 'validator.py'),
            *('val_loop.run(', 'test_loop.run(', 'in inference_detector', 'in inference_model'),
        ),
        (_EVALUATE_LESS_AT_ONCE, _EVALUATE_WITH_THE_HOOK),
        _KEEP_FEWER_RESULTS,
        progress=rb'(?:epoch|iter)\((?:val|test)\)\[|task/s,elapsed|\]\d+/\d+,elapsed|(?:test|val):\[',
    ),
    Place(
        'evaluating',
        ('in validat', 'in evaluat', 'in eval_'),
        (
            'Evaluate under torch.no_grad(), and move the results that you keep to the CPU.',
            _EVALUATE_LESS_AT_ONCE,
        ),
        _KEEP_FEWER_RESULTS,
    ),
)
_FRAMES = [(place, [squeeze(frame) for frame in place.frames]) for place in _PLACES]
# None is training, or an evaluation that ended with its scores.
_PROGRESS: list[tuple[Place | None, bytes]] = [
    *((place, place.progress) for place in _PLACES if place.progress),
    (None, rb'\(train\)\[|(?:epoch|iter):?\[\d|checkpointswillbesaved|resumedepoch'),
    (None, rb'(?:map|miou|top1|/ap):\d'),
]


def place_of(before: str) -> Place | None:
    """From the error's own traceback, or without one from the log's last lines."""
    text = squeeze(before)
    if b'pinmemorythread' in text:  # printed above the traceback, not in it
        return PINNING
    _, has_traceback, traceback = text.rpartition(b'mostrecentcalllast')
    place = next((place for place, frames in _FRAMES if any(f in traceback for f in frames)), None)
    return place if place or has_traceback else last_activity(before)


def last_activity(before: str) -> Place | None:
    text = squeeze(before)
    signs = [(m.start(), place) for place, sign in _PROGRESS for m in re.finditer(sign, text)]
    return max(signs, key=lambda sign: sign[0], default=(0, None))[1]


def at_place(finding: Finding, place: Place | None) -> Finding:
    """Causes that have nothing to do with the place, such as another process, stay as they are."""
    if place is None:
        return finding
    usual: tuple[str, ...]
    usual, fitting = USE_LESS, place.advice
    if finding.cause == 'host-memory':
        usual, fitting = USE_LESS_RAM, place.host_advice
    kept = tuple(step for step in finding.advice if step not in usual)
    if finding.cause == 'single-allocation':
        advice = (*fitting, *kept)
    elif kept != finding.advice:
        advice = (*kept, *fitting) if fitting else finding.advice
    else:
        return finding
    return replace(
        finding, reason=f'{finding.reason} It happened while {place.doing}.', advice=advice
    )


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
