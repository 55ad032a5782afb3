"""Errors of a process, its kernels or its ranks, which are neither about memory nor about data."""

from __future__ import annotations

from mmoom.diagnose.remedies import (
    CHECK_LABELS,
    FIND_BAD_SAMPLES,
    FIND_THE_KERNEL,
    LOG_THE_HANG,
    MATCH_THE_LIBRARIES,
)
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
        Rank.SPECIFIC,
        'not-memory',
        "The ranks couldn't connect to each other. After a restart by torchrun, they may have "
        'read the addresses of the processes before them.',
        (
            'For restarts, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, and give torchrun '
            '--rdzv_backend=c10d --rdzv_endpoint=HOST:29400.',
            'At a first start, set GLOO_SOCKET_IFNAME to a network interface that all ranks reach.',
        ),
        'connectFullMesh failed',
    ),
    Signature(
        Rank.SPECIFIC,
        'not-memory',
        "The launcher's port is taken, often by the ranks of an earlier run.",
        ('End those processes, or choose another port: --master_port, or PORT for dist_train.sh.',),
        'Error: Address already in use',
        'Error: The server socket has failed to listen',
        certain=True,
    ),
    Signature(
        Rank.BARE_CUDA,  # it may be a mere warning, so a refused allocation counts for as much
        'not-memory',
        "A CUDA library is missing, or doesn't match torch, the driver or the GPU.",
        (MATCH_THE_LIBRARIES,),
        'Could not load library libcu',
        'CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH',
        'CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED',
        'cuDNN version incompatibility',
        '_STATUS_ARCH_MISMATCH',
        'no kernel image is available',
        'driver version is insufficient',
        'is not compatible with the current PyTorch installation',
    ),
    Signature(
        Rank.AFTERMATH,
        None,
        "this rank gave up waiting for another, and the text doesn't say what that one was doing.",
        (
            "Pass the whole log, with every rank's output.",
            LOG_THE_HANG,
            'If one rank works alone for that long, as in a slow metric, raise the timeout.',
        ),
        'collective operation timeout',
        'Timed out waiting ... operation to complete',
    ),
    Signature(
        Rank.AFTERMATH,
        None,
        "this process stopped because another rank did, and the text lacks that one's error.",
        ("Pass the whole log, with every rank's output.",),
        'ChildFailedError',
        'Connection closed by peer',
    ),
)
