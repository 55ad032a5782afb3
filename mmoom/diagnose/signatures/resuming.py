"""Checkpoints that can't be written or read, and resumes that are slow or wrong."""

from __future__ import annotations

import functools

from mmoom.diagnose.signatures.base import Rank, Signature

_resume_error = functools.partial(Signature, Rank.SPECIFIC, 'not-memory', certain=True)

SIGNATURES = (
    Signature(
        Rank.WAIT,
        'not-memory',
        "To resume, MMEngine's loader reads and discards all earlier batches. That is slow and "
        'logs nothing, but it is no hang.',
        (
            'Add ResumeHook: it skips those batches without loading them.',
            'Or wait, for about as long as loading took in the earlier iterations.',
        ),
        'Advance dataloader ... steps to skip data',
        certain=True,
    ),
    _resume_error(
        'From torch 2.6, torch.load refuses a file that holds more than tensors and plain data, '
        "as MMEngine's checkpoints do.",
        (
            'For a file that you trust, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1. That also reaches '
            "a library's own torch.load.",
            "Add ResumeHook: with it, MMEngine's own checkpoints load, and safe loading stays on.",
        ),
        'Weights only load failed',
        'WeightsUnpickler error',
    ),
    _resume_error(
        'The checkpoint is cut short or damaged, as by a kill or a full disk while it was written.',
        (
            'Resume from the checkpoint before it, or copy or download the file again.',
            'Add ResumeHook: it writes each checkpoint whole or not at all, and goes on from the '
            'one before a damaged one.',
        ),
        'PytorchStreamReader failed',
    ),
    _resume_error(
        "A checkpoint couldn't be written, most often because the disk or a quota is full.",
        ('Free some space. To keep fewer checkpoints, give CheckpointHook max_keep_ckpts.',),
        'PytorchStreamWriter failed writing',
        'inline_container.cc ... unexpected pos',
        certain=False,
    ),
    _resume_error(
        "The checkpoint's optimizer doesn't fit this run's: it has other parameters, or none.",
        (
            'Resume with the model, frozen layers and optimizer settings that wrote it.',
            'To start a new run from its weights, give the file as load_from, without --resume.',
        ),
        'loaded state dict has a different number of parameter groups',
        'loaded state dict contains a parameter group that',
        'is not specified in param_groups ... when resuming an optimizer',
    ),
    _resume_error(
        'The run has gone past its last iteration, as after a resume from the middle of an epoch '
        "or with another number of batches. Gradient accumulation can't go on there.",
        (
            "Resume from an epoch's end, with the batch size and number of GPUs that wrote it.",
            'Add ResumeHook: its checkpoints also resume in the middle of an epoch.',
        ),
        'loss_factor should be larger than zero',
        certain=False,
    ),
    _resume_error(
        'The checkpoint is from a run on another number of GPUs.',
        ('Resume on as many GPUs as before, or pass --auto-scale-lr.',),
        'Error: Number of GPUs used for current experiment is not consistent',
    ),
    _resume_error(
        "torch 1.12.0 can't resume Adam on a GPU.",
        ('Upgrade torch to 1.12.1 or later.',),
        'If capturable=False, state_steps should not be CUDA tensors',
    ),
)
