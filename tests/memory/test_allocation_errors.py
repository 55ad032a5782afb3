import numpy as np
import pytest
import torch

from mmoom.memory.allocation_errors import is_out_of_memory


@pytest.mark.parametrize(
    'text',
    [
        'CUDA out of memory. Tried to allocate 20.00 MiB',
        'CUDA error: out of memory\nUse `TORCH_USE_CUDA_DSA` to enable device-side assertions.',
        'cuDNN error: CUDNN_STATUS_ALLOC_FAILED',
        'cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED',
        "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'",
        'CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`',
        'HIP out of memory. Tried to allocate 2.00 GiB.',
        'miopenStatusAllocFailed',
        'MPS backend out of memory (MPS allocated: 9.00 GB)',
        'NPU out of memory. Tried to allocate 2.00 MiB',
        'DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes.',
        'std::bad_alloc',
        'CUDA driver error: out of memory',
        'Triton Error [CUDA]: out of memory',
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830',
        'NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED at '
        '"/pytorch/c10/cuda/CUDACachingAllocator.cpp":963',
    ],
)
def test_each_backends_failed_allocation_is_recognised(text):
    assert is_out_of_memory(RuntimeError(text))


@pytest.mark.parametrize('allocate', [torch.empty, np.empty, bytearray])
def test_real_failures_on_the_host_are_recognised(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as raised:
        allocate(2**55)
    assert is_out_of_memory(raised.value)


@pytest.mark.parametrize(
    'error',
    [
        RuntimeError('CUDA error: device-side assert triggered'),
        RuntimeError('CUDA error: an illegal memory access was encountered; CUDA out of memory'),
        RuntimeError('cuDNN error: CUDNN_STATUS_EXECUTION_FAILED'),
        RuntimeError('could not create a primitive descriptor for a convolution'),
        RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "PeerToPeerAccess.cpp":83'),
        ValueError('the label "CUDA out of memory" is unknown'),
    ],
)
def test_other_errors_are_not(error):
    assert not is_out_of_memory(error)
