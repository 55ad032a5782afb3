"""Recognise a failed allocation."""

from __future__ import annotations

import gc
import re
from typing import Any, Callable, TypeVar

from mmoom.memory.cuda import Room, has_refused_a_tensor, least_room, release_cached_memory

Result = TypeVar('Result')

_ALLOCATION_FAILED = re.compile(
    r'(CUDA|HIP|NPU|XPU|MLU|MUSA|CPU|MPS backend)( (driver )?error:)? out of memory'
    r'|Error \[CUDA\]: out of memory'  # Triton, as it loads a kernel
    # On MIG slices and Jetsons, torch trips while it gathers the figures for its usual message.
    r'|NVML_SUCCESS == .* INTERNAL ASSERT FAILED at \S*CUDACachingAllocator'
    r'|CU(DNN|BLAS|SOLVER|SPARSE|FFT)_(STATUS_)?ALLOC_FAILED'
    r'|CUDNN_STATUS_INTERNAL_ERROR_(HOST|DEVICE)_ALLOCATION_FAILED'
    r'|(HIP|ROC)BLAS_STATUS_(ALLOC_FAILED|MEMORY_ERROR)|miopenStatusAllocFailed'
    r'|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|cudaErrorMemoryAllocation'
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r'|Invalid buffer size: [\d.]+ G|Insufficient memory'
    r"|Cuda failure (2 )?'out of memory'"  # NCCL
    # oneDNN says no more than this when its workspace can't be had.
    r'|could not (create|execute) a primitive$',
    re.IGNORECASE,
)
# A library says these when it has no room for its handle, and also when it is badly installed.
_FAILED_TO_START = re.compile(
    r'CU(DNN|BLAS|SOLVER|SPARSE)_STATUS_NOT_INITIALIZED|CU(DNN_STATUS|FFT)_INTERNAL_ERROR'
    r'|CURAND_STATUS_(ALLOCATION|INITIALIZATION)_FAILED'
    r'|when calling \W*cu(blas|blasLt|dnn|solverDn|sparse)Create\b'
    r'|Failed to CUDA (host )?[cm]?alloc'
)
# cuDNN says these when no workspace fits, and also when it can't load its kernels.
_NO_ALGORITHM = re.compile(r'Unable to find a valid cuDNN algorithm|unable to find an engine to')
# Kernels are loaded on first use, which needs room. Faulty kernels give these too.
_FAILED_TO_RUN = re.compile(
    r'CU(DNN|BLAS)_STATUS_EXECUTION_FAILED|CUBLAS_STATUS_INTERNAL_ERROR|CUFFT_EXEC_FAILED'
    r'|unhandled cuda error(?!.*Cuda failure)',
    re.DOTALL,
)
# After these the CUDA context is unusable, and later calls fail with any message.
_RUINED = re.compile(r'device-side assert triggered|illegal (memory access|instruction)')


def is_out_of_memory(error: BaseException) -> bool:
    """For a library's vague error it reads the GPUs, so ask before the cache is released."""
    if _RUINED.search(text := str(error)):
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == 'OutOfMemoryError':
        return True
    is_library_error = isinstance(error, RuntimeError) or type(error).__module__ == 'cv2'
    if not is_library_error:
        return False
    if _ALLOCATION_FAILED.search(text) or (_NO_ALGORITHM.search(text) and has_refused_a_tensor()):
        return True
    is_vague = any(one.search(text) for one in (_FAILED_TO_START, _NO_ALGORITHM, _FAILED_TO_RUN))
    return is_vague and least_room() is Room.FULL


def deserves_a_second_try(error: BaseException) -> bool:
    """A library couldn't start, though no GPU is full now. Another process may have filled one.

    If it fails again, memory is not the cause, and the error belongs to the user.
    """
    text = str(error) if isinstance(error, RuntimeError) else ''
    is_vague = _FAILED_TO_START.search(text) or _NO_ALGORITHM.search(text)
    return bool(is_vague) and not _RUINED.search(text) and least_room() is Room.AMPLE


def if_it_fits(allocate: Callable[[], Any]) -> Any:
    """Return what `allocate` does, or None if memory ran out."""
    try:
        return allocate()
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise


def with_second_try(action: Callable[[], Result]) -> Result:
    """For mmoom's own small jobs, which can be repeated. If memory runs out, free some first."""
    try:
        return action()
    except Exception as error:
        if not (is_out_of_memory(error) or deserves_a_second_try(error)):
            raise
    gc.collect()
    release_cached_memory()
    return action()
