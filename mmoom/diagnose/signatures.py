"""Failures that can be recognised by the text of their error message."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum

from mmoom.diagnose.arithmetic import SHRINK_THE_TENSOR, USE_LESS
from mmoom.diagnose.findings import Finding
from mmoom.diagnose.text import Pattern, loose, phrase


class Rank(IntEnum):
    """One error causes others. Among errors that occur together, the lowest rank is the cause."""

    KERNEL_ASSERTION = 0
    SPECIFIC = 1
    BROKEN_CONTEXT = 2
    BARE_CUDA = 3
    VAGUE = 4
    KILLED = 5
    EXCEPTION = 6
    AFTERMATH = 7


@dataclass(frozen=True, eq=False)
class Signature:
    rank: Rank
    finding: Finding
    patterns: tuple[Pattern, ...]


def _failure(rank: Rank, finding: Finding, *wordings: str | Pattern) -> Signature:
    patterns = (phrase(item) if isinstance(item, str) else item for item in wordings)
    return Signature(rank, finding, tuple(patterns))


FIND_THE_NAN = (
    'Add NaNSkipHook: it skips the batch, and names the sample and the first layer at fault.',
    'Under fp16, run that layer in fp32 or use bfloat16. Check for boxes of zero size.',
    'If the loss grew first, lower the learning rate, lengthen the warm-up or clip gradients.',
)
_USE_LESS_RAM = (
    'Lower num_workers and prefetch_factor, and turn off dataset caches: each worker has a copy.',
    'If memory grows during the run, find what holds it with MemoryLeakHook.',
    "Raise the job's or container's memory limit.",
)
_FIND_THE_KERNEL = (
    'Run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to get the line that really failed.'
)
_CHECK_LABELS = 'Check that labels lie in 0 to num_classes - 1, and indices within their tensors.'

HOST_ALLOCATION = _failure(
    Rank.SPECIFIC,
    Finding('host-memory', 'The host refused to allocate memory.', _USE_LESS_RAM, certain=True),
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
)
BARE_CUDA = _failure(
    Rank.BARE_CUDA,
    Finding('other-process', 'CUDA itself found no room.', ()),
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
)
OWN_STOP = _failure(
    Rank.SPECIFIC,
    Finding(
        None,
        'mmoom stopped the run when memory ran out, and the text lacks its diagnosis.',
        ('Pass the whole message, with the lines that follow it.',),
    ),
    'Training stopped at iteration ... memory ran out',
    "doesn't fit in memory even alone:",
)

SIGNATURES = (
    OWN_STOP,
    _failure(
        Rank.KERNEL_ASSERTION,
        Finding(
            'non-finite',
            "Binary cross-entropy got an input outside 0 to 1, which a sigmoid's output is only "
            'when it is NaN. Any CUDA or memory error after it is its aftermath.',
            (*FIND_THE_NAN[:2], 'If the input is a logit, use binary_cross_entropy_with_logits.'),
        ),
        'Assertion input_val ... failed',
        'Assertion input >= 0. && input <= 1.',
        'all elements of input should be between 0 and 1',
    ),
    _failure(
        Rank.KERNEL_ASSERTION,
        Finding(
            'not-memory',
            'Binary cross-entropy got a target outside 0 to 1.',
            ('Check for masks that hold 255, labels above 1, and soft targets that are NaN.',),
        ),
        'Assertion target_val',
        'all elements of target should be between 0 and 1',
    ),
    _failure(
        Rank.KERNEL_ASSERTION,
        Finding('non-finite', 'Sampling got NaN, infinite or negative odds.', FIND_THE_NAN),
        'probability tensor contains either',
        'invalid multinomial distribution (encountering probability entry',
    ),
    _failure(
        Rank.KERNEL_ASSERTION,
        Finding(
            'not-memory',
            'A kernel got an index or label that is out of range. Any CUDA or memory error after '
            'it is its aftermath.',
            (_CHECK_LABELS, _FIND_THE_KERNEL),
            certain=True,
        ),
        'Assertion srcIndex',
        'Assertion t >= 0',
        'Assertion cur_target',
        'Assertion ... index out of bounds',
        'Assertion indexValue',
    ),
    _failure(
        Rank.SPECIFIC,
        Finding(
            'non-finite',
            "The Hungarian matcher's costs hold NaN or infinity, so the predictions or the target "
            'boxes did before it.',
            FIND_THE_NAN,
            certain=True,
        ),
        'cost matrix is infeasible',
        'matrix contains invalid numeric entries',
    ),
    _failure(
        Rank.SPECIFIC,
        Finding('non-finite', 'A check for NaN or infinity failed.', FIND_THE_NAN, certain=True),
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
        'Training stopped, since ... were non-finite',
        'Training stopped, since GradScaler dropped',
        'The weights ... are non-finite',
    ),
    _failure(
        Rank.SPECIFIC,
        Finding(
            'non-finite',
            "A check that boxes' corners are in order failed, as it does when they are NaN.",
            FIND_THE_NAN,
        ),
        'assert (boxes1[:, 2:] >= boxes1[:, :2]).all() ... AssertionError',
    ),
    _failure(
        Rank.SPECIFIC,
        Finding(
            'non-finite',
            'A value is too large for fp16, whose largest is 65,504.',
            ('Use torch.finfo(x.dtype).min for masks, or run that layer in fp32 or bfloat16.',),
            certain=True,
        ),
        'Half without overflow',
    ),
    _failure(
        Rank.SPECIFIC,
        Finding(
            'shared-memory',
            "The shared memory that carries batches from the loader's workers is full.",
            (
                'Enlarge /dev/shm: docker run --shm-size=8g or --ipc=host, or in Kubernetes an '
                'emptyDir with medium: Memory.',
                'Lower num_workers or prefetch_factor. num_workers=0 needs no shared memory.',
            ),
        ),
        'Unexpected bus error encountered in worker',
        'killed by signal: Bus error',
        'unable to write to file </torch_',
        'unable to allocate shared memory',
        "Couldn't open shared file mapping",
        'Error while creating shared memory segment',
        'failed to extend /dev/shm',
    ),
    _failure(
        Rank.SPECIFIC,
        Finding('single-allocation', "One tensor is over Metal's size limit.", SHRINK_THE_TENSOR),
        'Error: Invalid buffer size:',
    ),
    HOST_ALLOCATION,
    _failure(
        Rank.SPECIFIC,
        Finding(
            'host-memory',
            'The system killed the process because the host or the job ran out of RAM.',
            _USE_LESS_RAM,
            certain=True,
        ),
        'Out of memory: Kill',
        'oom-kill',
        'oom_kill event',
        'Reason: OOMKilled',
        '"OOMKilled": true',
        'Exceeded job memory limit',
        'srun: error ... Out Of Memory',
        'node running low on memory',
    ),
    _failure(
        Rank.SPECIFIC,
        Finding(
            'not-memory',
            'The process ran out of file descriptors. Each tensor from a loader worker takes one.',
            ("Raise ulimit -n, or call torch.multiprocessing.set_sharing_strategy('file_system')",),
        ),
        'Too many open files',
        'received 0 items of ancdata',
    ),
    _failure(
        Rank.BROKEN_CONTEXT,
        Finding(
            'not-memory',
            'A kernel used a bad address. No allocation was refused.',
            (_FIND_THE_KERNEL, _CHECK_LABELS, 'Rebuild mmcv and other extensions for this torch.'),
            certain=True,
        ),
        'illegal memory access was encountered',
        'error: misaligned address',
    ),
    _failure(
        Rank.BROKEN_CONTEXT,
        Finding(
            'not-memory',
            "A kernel's assertion failed, most often for a label out of range or a NaN.",
            ('Pass the "Assertion ... failed" lines too: they say which.', _FIND_THE_KERNEL),
        ),
        'device-side assert triggered',
    ),
    BARE_CUDA,
    _failure(
        Rank.SPECIFIC,
        Finding(
            'batch-too-large',
            'The GPU ran out of memory, and torch failed to read the figures for its message. '
            'That happens on MIG slices and Jetsons.',
            USE_LESS,
        ),
        'NVML_SUCCESS ... CUDACachingAllocator',
    ),
    _failure(
        Rank.VAGUE,
        Finding(
            None,
            "a GPU ran out of memory, but with no figures the text doesn't say what filled it.",
            (
                'Watch nvidia-smi during the run. If another process holds the memory, stop it.',
                'If this process fills the GPU, lower the batch or add AutoBatchHook.',
            ),
        ),
        '_STATUS_ALLOC_FAILED',
        'CUFFT_ALLOC_FAILED',
        'CUDA out of memory',
        'HIP out of memory',
        'Error: Allocation on device',
    ),
    _failure(
        Rank.VAGUE,
        Finding(
            None,
            'a CUDA library failed in a way that a full GPU causes, but so do bad shapes and '
            'mismatched versions.',
            ('Check with nvidia-smi whether the GPU is full.', _FIND_THE_KERNEL),
        ),
        'Unable to find a valid cuDNN algorithm',
        'unable to find an engine to execute',
        '_STATUS_NOT_INITIALIZED',
        '_STATUS_INTERNAL_ERROR',
        '_STATUS_EXECUTION_FAILED',
    ),
    _failure(
        Rank.VAGUE,
        Finding(
            'not-memory',
            "The scheduler ended the job at the job's time limit.",
            ('Ask for more time, or resume from the last checkpoint.',),
            certain=True,
        ),
        'DUE TO TIME LIMIT',
    ),
    _failure(
        Rank.KILLED,
        Finding(
            'host-memory',
            "The process got SIGKILL, which is how Linux ends it when the host's RAM runs out.",
            ('Confirm it with `dmesg -T | grep -i "killed process"`.', *_USE_LESS_RAM),
        ),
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
        Pattern(re.compile(r'\bKilled\b(?! (?!python)[a-z\d]+ )'), (b'kill', b'killed')),
    ),
    _failure(
        Rank.AFTERMATH,
        Finding(
            None,
            'this process stopped because another rank or a loader worker did, and the text '
            "lacks that one's error.",
            ("Pass the whole log, with every rank's output.",),
        ),
        'ChildFailedError',
        'collective operation timeout',
        'Connection closed by peer',
        'DataLoader worker ... exited unexpectedly',
    ),
)


def _non_finite_field(name: str) -> tuple[Pattern, ...]:
    """Match `loss_cls: nan` or `'loss': tensor(inf`, but not `best_loss`, which starts at inf."""
    field = rf'(?<!best[_ ])(?<!min[_ ])(?<!max[_ ]){loose(name)}[\w.\n]{{0,30}}["\']?\s*'
    separators = (':', '=', 'is', ':tensor(', '=tensor(')
    values = (start + number for start in separators for number in ('nan', '-nan', 'inf', '-inf'))
    return tuple(
        Pattern(
            re.compile(rf'{field}{loose(value)}\b', re.IGNORECASE),
            (value[-3:].encode(), name.encode(), value.encode()),
        )
        for value in values
    )


NON_FINITE_LOSS = _non_finite_field('loss')
NON_FINITE_NORM = _non_finite_field('grad_norm')
FINITE_LOSS = re.compile(r'[Ll]oss["\']?\s?[:=]\s*-?\d')
EXCEPTION = tuple(
    Pattern(re.compile(regex, re.MULTILINE), (needle,))
    for regex, needle in (
        (r'\b[A-Z]\w{0,60}\n?Error\s?:|\bAssertionError\b', b'error'),
        (r'\b\w{0,60}Exception:', b'exception:'),
        (r'\b(?:NotImplementedError|KeyboardInterrupt|StopIteration)\b', b'traceback'),
        ('Segmentation fault', b'segmentationfault'),
        ('TrainingStopped:', b'trainingstopped'),
        ('SIGSEGV', b'sigsegv'),
    )
)
# Exceptions that only report that another process failed.
SECOND_HAND = re.compile(
    r'ChildFailed|SignalException|CalledProcess|Process(?:Raised|Exited)|Dist\w+Error|NCCL|'
    r'BrokenPipe|EOFError|Connection ?(?:closed|reset|refused)|exited unexpectedly|Socket Timeout',
    re.IGNORECASE,
)
