"""Errors that a NaN or an infinity causes."""

from __future__ import annotations

import functools

from mmoom.diagnose.remedies import FIND_THE_NAN
from mmoom.diagnose.signatures.base import Rank, Signature

_non_finite = functools.partial(Signature, Rank.SPECIFIC, 'non-finite')

SIGNATURES = (
    Signature(
        Rank.KERNEL_ASSERTION,
        'non-finite',
        "Binary cross-entropy got an input outside 0 to 1, which a sigmoid's output is only "
        'when it is NaN. Any CUDA or memory error after it is its aftermath.',
        (*FIND_THE_NAN[:3], 'If the input is a logit, use binary_cross_entropy_with_logits.'),
        'Assertion input_val ... failed',
        'Assertion input >= 0. && input <= 1.',
        'all elements of input should be between 0 and 1',
    ),
    Signature(
        Rank.KERNEL_ASSERTION,
        'non-finite',
        'Sampling got NaN, infinite or negative odds.',
        FIND_THE_NAN,
        'probability tensor contains either',
        'invalid multinomial distribution (encountering probability entry',
    ),
    _non_finite(
        "The Hungarian matcher's costs hold NaN or infinity, so the predictions or the target "
        'boxes did before it.',
        FIND_THE_NAN,
        'cost matrix is infeasible',
        'matrix contains invalid numeric entries',
        certain=True,
    ),
    _non_finite(
        'A check for NaN or infinity failed.',
        FIND_THE_NAN,
        'assert ... isnan( ... AssertionError',
        'assert ... isinf( ... AssertionError',
        'assert ... isfinite( ... AssertionError',
        'become infinite or NaN',
        'became infinite or NaN',
        'contain Inf/NaN',
        'contains infinite or NaN',
        'returned nan values in its',
        'is non-finite, so it cannot be clipped',
        'Input contains NaN',
        'contains NaN or Inf',
        'must not contain infs or NaNs',
        'cannot convert float NaN to integer',
        'cannot convert float infinity to integer',
        'found invalid values ... nan',
        'Minimum loss scale reached',
        'loss scale already at minimum',
        'non-finite loss',
        'NaN loss detected',
        'Error: NaN',
        certain=True,
    ),
    _non_finite(
        "A check that boxes' corners are in order failed, as it does when they are NaN.",
        FIND_THE_NAN,
        'assert (boxes1[:, 2:] >= boxes1[:, :2]).all() ... AssertionError',
    ),
    _non_finite(
        'A value is too large for fp16, whose largest is 65,504.',
        ('Use torch.finfo(x.dtype).min for masks, or run that layer in fp32 or bfloat16.',),
        'Half without overflow',
        certain=True,
    ),
)
