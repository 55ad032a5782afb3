"""Recognise a failed allocation."""

from __future__ import annotations

import gc
import re
from typing import Any, Callable, TypeVar

from mmoom.memory.cuda import release_cached_memory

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
    # cuDNN and oneDNN say no more than this when their workspace can't be had.
    r'|Unable to find a valid cuDNN algorithm|unable to find an engine to execute'
    r'|could not (create|execute) a primitive$',
    re.IGNORECASE,
)
# After these the CUDA context is unusable, and later calls fail with any message.
_RUINED = re.compile(r'device-side assert triggered|illegal (memory access|instruction)')


def is_out_of_memory(error: BaseException) -> bool:
    if _RUINED.search(str(error)):
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == 'OutOfMemoryError':
        return True
    is_library_error = isinstance(error, RuntimeError) or type(error).__module__ == 'cv2'
    return is_library_error and bool(_ALLOCATION_FAILED.search(str(error)))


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
        if not is_out_of_memory(error):
            raise
    gc.collect()
    release_cached_memory()
    return action()
