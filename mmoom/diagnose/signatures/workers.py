"""Loader workers that die, stall or can't start."""

from __future__ import annotations

import functools

from mmoom.diagnose.remedies import LOG_THE_HANG, REPLACE_WORKERS, WITHOUT_WORKERS
from mmoom.diagnose.signatures.base import Rank, Signature

_worker_error = functools.partial(Signature, Rank.SPECIFIC, 'not-memory', certain=True)
_CRASHES = ('Segmentation fault', 'Aborted', 'Floating point exception', 'Illegal instruction')

SIGNATURES = (
    Signature(
        Rank.VAGUE,  # a worker also aborts after a failed allocation
        'not-memory',
        'A loader worker crashed in native code, most often in a decoder that met a damaged file.',
        (REPLACE_WORKERS, WITHOUT_WORKERS, 'If it strikes at random, call cv2.setNumThreads(0).'),
        *(f'killed by signal: {name}' for name in _CRASHES),
        'Unexpected segmentation fault encountered in worker',
        'Unexpected floating-point exception encountered in worker',
    ),
    Signature(
        Rank.AFTERMATH,
        None,
        "a loader worker died, and the text doesn't say why.",
        (
            "Pass the whole log: the worker's own error comes earlier.",
            'Look for a lack of RAM with `dmesg -T`, and of shared memory with `df -h /dev/shm`.',
            WITHOUT_WORKERS,
            REPLACE_WORKERS,
        ),
        'DataLoader worker ... exited unexpectedly',
        'Pin memory thread exited unexpectedly',
    ),
    _worker_error(
        "A loader worker gave no batch within the loader's timeout.",
        (LOG_THE_HANG, 'Look for a slow disk or a stuck transform, or raise the timeout.'),
        'DataLoader timed out after',
    ),
    _worker_error(
        'A forked loader worker used CUDA.',
        ("Keep the dataset and its transforms on the CPU, or start workers with 'spawn'.",),
        'Cannot re-initialize CUDA in forked subprocess',
    ),
    _worker_error(
        'A new worker imported the script, which started the training again.',
        ("Put the script's work under `if __name__ == '__main__':`.",),
        'An attempt has been made to start a new process before',
    ),
    _worker_error(
        "An object can't be sent to another process, such as a loader worker that is spawned.",
        (
            "Define the dataset's functions and classes at a module's top level, with no lambda, "
            'and open its files in the worker.',
            'Or set num_workers=0 and persistent_workers=False.',
        ),
        "Error: Can't pickle",
        "Error: Can't get local object",
        'ForkingPickler ... Error: cannot pickle',
        certain=False,
    ),
    _worker_error(
        'The loader has an option that needs workers, and num_workers is 0.',
        ('Set persistent_workers=False, and remove prefetch_factor.',),
        'persistent_workers option needs num_workers > 0',
        'prefetch_factor option could only be specified in multiprocessing',
    ),
    _worker_error(
        'A worker or a pool process tried to start processes of its own.',
        ('Set num_workers=0 there, or use threads inside the dataset.',),
        'daemonic processes are not allowed to have children',
    ),
)
