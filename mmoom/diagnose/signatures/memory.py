"""Errors that say that memory ran out, but lack an allocator's figures."""

from __future__ import annotations

import re
from dataclasses import replace

from mmoom.diagnose.findings import Finding
from mmoom.diagnose.places import at_place, judge_bare_error, last_activity, place_of
from mmoom.diagnose.remedies import (
    FIND_THE_KERNEL,
    MATCH_THE_LIBRARIES,
    OUTLIVE_A_KILL,
    REPLACE_WORKERS,
    SHRINK_THE_TENSOR,
    USE_LESS,
    USE_LESS_RAM,
)
from mmoom.diagnose.signatures.base import Rank, Signature
from mmoom.diagnose.text import Pattern, Site, loose, squeeze
from mmoom.utils.units import format_bytes, parse_bytes

_HOST_REQUEST = re.compile(r'toallocate(\d{1,20}(?:\.\d{0,6})?(?:bytes|[kmgtpe]i?b))')
_LARGER_THAN_MOST_HOSTS = 2**40


def _placed(finding: Finding, site: Site) -> list[Finding]:
    return [at_place(finding, place_of(site.before))]


def _killed(finding: Finding, site: Site) -> list[Finding]:
    """A traceback here is of a process that lived on, and says nothing of the one that died."""
    placed = at_place(finding, last_activity(site.before))
    is_a_worker = b'dataloaderworker' in squeeze(site.before[-80:])
    return [
        replace(placed, advice=(*placed.advice, REPLACE_WORKERS if is_a_worker else OUTLIVE_A_KILL))
    ]


def _refused_by_the_host(finding: Finding, site: Site) -> list[Finding]:
    match = _HOST_REQUEST.search(squeeze(site.after[:300]).decode())
    if request := parse_bytes(match[1]) if match else 0:
        advice = finding.advice
        if request >= 2**30:
            check = (
                "Check the shapes at the traceback's last line, and compute that array in chunks."
            )
            advice = (check,) if request >= _LARGER_THAN_MOST_HOSTS else (check, *advice)
        reason = f'The host refused {format_bytes(request)} of RAM. No GPU memory is involved.'
        finding = replace(finding, reason=reason, advice=advice)
    return _placed(finding, site)


HOST_ALLOCATION = Signature(
    Rank.SPECIFIC,
    'host-memory',
    'The host refused to allocate memory.',
    USE_LESS_RAM,
    "DefaultCPUAllocator: can't allocate memory",
    'DefaultCPUAllocator: not enough memory',
    'Torch: not enough memory',
    'Unable to allocate ... for an array',
    'Unable to allocate array with shape',
    'Insufficient memory) Failed to allocate',
    'std::bad_alloc',
    'Error: bad allocation',
    '[Errno 12] Cannot allocate memory',
    'unable to mmap ... Cannot allocate memory',
    'paging file is too small',
    '[WinError 1455]',
    Pattern(re.compile(rf'(?<![\w.])(?<!except ){loose("MemoryError")}'), (b'memoryerror',)),
    read=_refused_by_the_host,
    certain=True,
)
BARE_CUDA = Signature(
    Rank.BARE_CUDA,
    'other-process',
    'CUDA itself found no room.',
    (),
    'CUDA error: out of memory',
    'HIP error: out of memory',
    'CUDA driver error: out of memory',
    'cuda runtime error (2) : out of memory',
    'Error 2: out of memory',
    "Cuda failure 'out of memory'",
    "Cuda failure 2 'out of memory'",
    'Error [CUDA]: out of memory',
    'CUDA_ERROR_OUT_OF_MEMORY',
    'cudaErrorMemoryAllocation',
    read=lambda _, site: [judge_bare_error(place_of(site.before))],
)

SIGNATURES = (
    HOST_ALLOCATION,
    BARE_CUDA,
    Signature(
        Rank.SPECIFIC,
        'shared-memory',
        "The shared memory that carries batches from the loader's workers is full.",
        (
            'Enlarge /dev/shm: docker run --shm-size=8g or --ipc=host, or in Kubernetes an '
            'emptyDir with medium: Memory.',
            'Lower num_workers or prefetch_factor. num_workers=0, with persistent_workers=False, '
            'needs no shared memory.',
        ),
        'Unexpected bus error encountered in worker',
        'killed by signal: Bus error',
        'unable to write to file </torch_',
        'unable to allocate shared memory',
        "Couldn't open shared file mapping",
        'Error while creating shared memory segment',
        'failed to extend /dev/shm',
    ),
    Signature(
        Rank.SPECIFIC,
        'single-allocation',
        "One tensor is over Metal's size limit.",
        SHRINK_THE_TENSOR,
        'Error: Invalid buffer size:',
    ),
    Signature(
        Rank.SPECIFIC,
        'host-memory',
        'The system killed the process because the host or the job ran out of RAM.',
        USE_LESS_RAM,
        'Out of memory: Kill',
        'oom-kill',
        'oom_kill event',
        'Reason: OOMKilled',
        '"OOMKilled": true',
        'Exceeded job memory limit',
        'srun: error ... Out Of Memory',
        'node running low on memory',
        read=_killed,
        certain=True,
    ),
    Signature(
        Rank.SPECIFIC,
        'batch-too-large',
        'The GPU ran out of memory, and torch failed to read the figures for its message. '
        'That happens on MIG slices and Jetsons.',
        USE_LESS,
        'NVML_SUCCESS ... CUDACachingAllocator',
        read=_placed,
    ),
    Signature(
        Rank.LIBRARY,
        None,
        "a GPU ran out of memory, but with no figures the text doesn't say what filled it.",
        (
            'Watch nvidia-smi during the run. If another process holds the memory, stop it.',
            *USE_LESS,
        ),
        '_STATUS_ALLOC_FAILED',
        'CUFFT_ALLOC_FAILED',
        'DEVICE_ALLOCATION_FAILED',
        'CUDA out of memory',
        'HIP out of memory',
        'Error: Allocation on device',
        read=_placed,
    ),
    Signature(
        Rank.LIBRARY,
        None,
        "a CUDA library couldn't start. Most often the GPU had no room left for it, but a "
        'mismatched installation says the same.',
        (
            "If nvidia-smi shows a full GPU, stop any other process on it. Libraries can't use "
            "the memory in torch's cache.",
            *USE_LESS[:2],
            f'If it fails on an empty GPU too, memory is not the cause. {MATCH_THE_LIBRARIES}',
        ),
        '_STATUS_NOT_INITIALIZED',
        'INTERNAL_ERROR ... Create(handle)',
        'error when calling cusparseCreate',
        'CUFFT_INTERNAL_ERROR',
        'Failed to CUDA calloc',
        'Failed to CUDA malloc',
        read=_placed,
    ),
    Signature(
        Rank.VAGUE,
        None,
        'a CUDA library failed in a way that a full GPU causes, but so do bad shapes and '
        'mismatched versions.',
        ('Check with nvidia-smi whether the GPU is full.', FIND_THE_KERNEL),
        'Unable to find a valid cuDNN algorithm',
        'unable to find an engine to execute',
        '_STATUS_INTERNAL_ERROR',
        '_STATUS_EXECUTION_FAILED',
        'CUFFT_EXEC_FAILED',
    ),
    Signature(
        Rank.KILLED,
        'host-memory',
        "The process got SIGKILL, which is how Linux ends it when the host's RAM runs out.",
        ('Confirm it with `dmesg -T | grep -i "killed process"`.', *USE_LESS_RAM),
        'exitcode: -9',
        'exit code -9',
        'return code = -9',
        'exit code 137',
        'exit code: 137',
        'with code 137',
        'exit status 137',
        'Signal 9 (SIGKILL)',
        'signal 9 (Killed)',
        'with signal SIGKILL',
        'Signals.SIGKILL: 9',
        'killed by signal: Killed',
        '已杀死',
        # Matches the shell's "Killed", but not a sentence such as "Killed 3 idle workers".
        # It may follow a progress bar's "ETA: 12s" with no space.
        Pattern(
            re.compile(r'(?:\b|(?<=\ds))Killed\b(?! (?!python)[a-z\d]+ )'), (b'kill', b'killed')
        ),
        read=_killed,
    ),
)
