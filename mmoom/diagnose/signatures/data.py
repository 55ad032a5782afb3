"""Errors that bad labels, files or dataset settings cause."""

from __future__ import annotations

import functools

from mmoom.diagnose.remedies import (
    CHECK_CLASS_NAMES,
    CHECK_LABELS,
    FIND_BAD_SAMPLES,
    FIND_THE_KERNEL,
    LEAVE_IT_OUT,
)
from mmoom.diagnose.signatures.base import Rank, Signature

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
            LEAVE_IT_OUT,
        ),
        'Error: image file is truncated',
        'Error: cannot identify image file',
        'Error: broken data stream when reading image file',
        'Error: unrecognized data stream contents',
        'Error: Truncated File Read',
        'Error: broken PNG file',
        'Error: decoder error',
        'Error: not a TIFF file',
        'Error: Not a JPEG file',
        'Error: Image is incomplete or truncated',
        'Error: failed to load image',
        'error: (-215:Assertion failed) !ssize.empty()',
        'error: (-215:Assertion failed) !_src.empty()',
        'error: (-215:Assertion failed) !buf.empty()',
        "img.shape ... 'NoneType' object has no attribute 'shape'",
        *(
            f"No such file or directory: ... .{kind}'"
            for kind in ('jpg', 'jpeg', 'png', 'tif', 'bmp')
        ),
    ),
    _data_error(
        'An image has more pixels than its decoder allows.',
        (
            'Shrink it, or cut it into tiles.',
            'For files that you trust, raise PIL.Image.MAX_IMAGE_PIXELS or '
            'OPENCV_IO_MAX_IMAGE_PIXELS.',
        ),
        'DecompressionBombError',
        'pixels <= CV_IO_MAX_IMAGE_PIXELS',
        certain=True,
    ),
    _data_error(
        "The evaluator's annotation file lacks images that were predicted: it is of another split.",
        ("Give the evaluator the ann_file of its loader's dataset.", FIND_BAD_SAMPLES),
        'Error: Results do not correspond to current coco set',
        certain=True,
    ),
    _data_error(
        'The metric asks for more top classes than the model has.',
        ("Set the evaluator's topk=(1,), and the head's too.",),
        'accuracy is unavailable since the number of categories',
        certain=True,
    ),
    _data_error(
        'A package, often pycocotools, is older than this NumPy, which has dropped a name it uses.',
        ("Upgrade the package in the traceback's last line, or install numpy<1.24.",),
        *(f"module 'numpy' has no attribute '{name}'" for name in ('float', 'int', 'bool')),
        certain=True,
    ),
    Signature(
        Rank.SYMPTOM,
        'not-memory',
        'A decoder complained of a damaged file, and may have given a part of its picture.',
        (FIND_BAD_SAMPLES, 'Save that file again, or remove it.'),
        'Corrupt JPEG data',
        'Premature end of JPEG file',
        'libpng error',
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
