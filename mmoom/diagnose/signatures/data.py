"""Errors that bad labels, files or dataset settings cause."""

from __future__ import annotations

import functools

from mmoom.diagnose.remedies import (
    CHECK_CLASS_NAMES,
    CHECK_LABELS,
    FIND_BAD_SAMPLES,
    FIND_THE_KERNEL,
)
from mmoom.diagnose.signatures.base import Rank, Signature

_LEAVE_IT_OUT = 'Add NaNSkipHook: it names such a sample, and trains on without it.'
_data_error = functools.partial(Signature, Rank.SPECIFIC, 'not-memory')

SIGNATURES = (
    Signature(
        Rank.KERNEL_ASSERTION,
        'not-memory',
        'Binary cross-entropy got a target outside 0 to 1.',
        (
            'Check for masks that hold 255, labels above 1, and soft targets that are NaN.',
            FIND_BAD_SAMPLES,
        ),
        'Assertion target_val',
        'all elements of target should be between 0 and 1',
    ),
    Signature(
        Rank.KERNEL_ASSERTION,
        'not-memory',
        'A kernel got an index or label that is out of range. Any CUDA or memory error after '
        'it is its aftermath.',
        (CHECK_LABELS, FIND_BAD_SAMPLES, FIND_THE_KERNEL),
        'Assertion srcIndex',
        'Assertion t >= 0',
        'Assertion cur_target',
        'Assertion ... index out of bounds',
        'Assertion indexValue',
        certain=True,
    ),
    _data_error(
        'A label or an index is out of range.',
        (CHECK_LABELS, FIND_BAD_SAMPLES),
        'IndexError: Target ... is out of bounds',
        'Class values must be smaller than num_classes',
        'Class values must be non-negative',
        'index out of range in self',
        certain=True,
    ),
    _data_error(
        'An image is missing or damaged.',
        (
            FIND_BAD_SAMPLES,
            'If all are missing, correct data_root and data_prefix.',
            _LEAVE_IT_OUT,
        ),
        'Error: image file is truncated',
        'Error: cannot identify image file',
        'Error: broken data stream when reading image file',
        'Error: failed to load image',
        'error: (-215:Assertion failed) !_src.empty()',
        'error: (-215:Assertion failed) !buf.empty()',
        "img.shape ... 'NoneType' object has no attribute 'shape'",
        *(
            f"No such file or directory: ... .{kind}'"
            for kind in ('jpg', 'jpeg', 'png', 'tif', 'bmp')
        ),
    ),
    _data_error(
        'A box has no width or no height.',
        ('Fix or filter such boxes in the annotations.', FIND_BAD_SAMPLES),
        'All bounding boxes should have positive height and width',
        certain=True,
    ),
    _data_error(
        'The dataset has no usable sample, as when every annotation was filtered out.',
        (CHECK_CLASS_NAMES, FIND_BAD_SAMPLES),
        'need at least one array to concatenate',
        'Cannot find valid image after',
        'num_samples should be a positive integer value, but got num_samples=0',
    ),
    _data_error(
        'BatchNorm got a batch of one sample, most often the last batch of an epoch.',
        ('Set drop_last=True in the training loader, with a batch size of at least 2.',),
        'Expected more than 1 value per channel when training',
        certain=True,
    ),
    Signature(
        Rank.SYMPTOM,
        'not-memory',
        'The model predicted no object in the whole evaluation.',
        (
            CHECK_CLASS_NAMES,
            FIND_BAD_SAMPLES,
            'Pass the training log too: a loss that became NaN or huge does the same.',
        ),
        'The testing results of the whole dataset is empty',
    ),
)
