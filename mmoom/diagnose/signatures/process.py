"""Errors of a process, its kernels or its ranks, which are neither about memory nor about data."""

from __future__ import annotations

from mmoom.diagnose.remedies import CHECK_LABELS, FIND_BAD_SAMPLES, FIND_THE_KERNEL
from mmoom.diagnose.signatures.base import Rank, Signature

SIGNATURES = (
    Signature(
        Rank.SPECIFIC,
        'not-memory',
        'The process ran out of file descriptors. Each tensor from a loader worker takes one.',
        ("Raise ulimit -n, or call torch.multiprocessing.set_sharing_strategy('file_system')",),
        'Too many open files',
        'received 0 items of ancdata',
    ),
    Signature(
        Rank.BROKEN_CONTEXT,
        'not-memory',
        'A kernel used a bad address. No allocation was refused.',
        (FIND_THE_KERNEL, CHECK_LABELS, 'Rebuild mmcv and other extensions for this torch.'),
        'illegal memory access was encountered',
        'error: misaligned address',
        certain=True,
    ),
    Signature(
        Rank.BROKEN_CONTEXT,
        'not-memory',
        "A kernel's assertion failed, most often for a label out of range or a NaN.",
        (
            'Pass the "Assertion ... failed" lines too: they say which.',
            FIND_BAD_SAMPLES,
            FIND_THE_KERNEL,
        ),
        'device-side assert triggered',
    ),
    Signature(
        Rank.VAGUE,
        'not-memory',
        "The scheduler ended the job at the job's time limit.",
        ('Ask for more time, or resume from the last checkpoint.',),
        'DUE TO TIME LIMIT',
        certain=True,
    ),
    Signature(
        Rank.AFTERMATH,
        None,
        'this process stopped because another rank or a loader worker did, and the text '
        "lacks that one's error.",
        ("Pass the whole log, with every rank's output.",),
        'ChildFailedError',
        'collective operation timeout',
        'Connection closed by peer',
        'DataLoader worker ... exited unexpectedly',
    ),
)
