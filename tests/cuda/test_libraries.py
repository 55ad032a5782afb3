"""CUDA's libraries say the same on a full card as when they are badly installed."""

from contextlib import nullcontext

import pytest
import torch

from mmoom.memory.allocation_errors import deserves_a_second_try, is_out_of_memory
from tests.support import card, faults
from tests.support.card import side
from tests.support.runs import EXACT, Call, assert_same

pytestmark = pytest.mark.only_on('simulated', reason='it tells the simulated driver when to fail')
TOY = dict(batch=8, size=side(256), changes=dict(depth=8), iters=2)
CUBLAS = 'CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`'
NO_ENGINE = 'GET was unable to find an engine to execute this computation'
TO_START = [
    CUBLAS,
    NO_ENGINE,
    'CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling cublasLtMatmul with transpose_mat1 1',
    'cuDNN error: CUDNN_STATUS_NOT_INITIALIZED',
    'cuDNN error: CUDNN_STATUS_INTERNAL_ERROR',
    'cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`',
    'CUDA error: initialization error when calling `cusparseCreate(handle)`',
    'cuFFT error: CUFFT_INTERNAL_ERROR',
    'ncclUnhandledCudaError: Call to CUDA function failed.\nFailed to CUDA calloc 10485760 bytes',
]
TO_RUN = [
    'CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa, opb)`',
    'NCCL Error 1: unhandled cuda error',
]
NEVER = [
    'cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED, when calling `cusolverDnXsyevd(handle)`',
    "NCCL error: unhandled cuda error\nLast error:\nCuda failure 1 'invalid argument'",
    'cuDNN error: CUDNN_STATUS_NOT_SUPPORTED',
]


@pytest.fixture(autouse=True)
def no_earlier_failures(monkeypatch):
    monkeypatch.setattr('tests.support.simulated_cuda.memory.failures', 0)


def raising(text):
    def fail(_):
        raise RuntimeError(text)

    return fail


@pytest.mark.parametrize('text', [*TO_START, *TO_RUN, *NEVER])
def test_a_vague_error_is_a_failed_allocation_only_on_a_full_card(text):
    error, _held = RuntimeError(text), torch.ones(8, device='cuda')
    assert not is_out_of_memory(error) and deserves_a_second_try(error) == (text in TO_START)
    with card.of_size(torch.cuda.memory_reserved()):
        assert is_out_of_memory(error) == (text not in NEVER)


def test_cudnn_finds_no_engine_because_the_allocator_refused_its_workspace():
    _held = torch.ones(8, device='cuda')
    with card.of_size(torch.cuda.memory_reserved()), pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**26, device='cuda')
    assert is_out_of_memory(RuntimeError(NO_ENGINE))


def test_after_a_failed_assertion_it_is_neither(monkeypatch):
    _held = torch.ones(8, device='cuda')
    with card.of_size(torch.cuda.memory_reserved()), monkeypatch.context() as patch:
        patch.setattr('tests.support.simulated_cuda.state.failed_assert', 'index out of bounds')
        assert not is_out_of_memory(RuntimeError(CUBLAS))
        assert not deserves_a_second_try(RuntimeError(CUBLAS))


@pytest.mark.parametrize('hook', [EXACT, dict(type='NaNSkipHook')])
def test_a_library_that_starts_on_the_second_try_costs_no_plan(train, hook):
    fault = faults.Inject('backbone.1.0', {1}, raising(CUBLAS), backward=True, times=1)
    run = train('toy', [hook, fault])
    assert [event['action'] for event in run.events('oom')] == ['collect']
    assert_same(run.weights, train('toy').weights)


def test_forward_and_backward_may_each_fail_to_start_a_library(train):
    failures = [
        faults.Inject('backbone.1.0', {1}, raising(CUBLAS), backward=backward, times=1)
        for backward in (False, True)
    ]
    assert_same(train('toy', [EXACT, *failures]).weights, train('toy').weights)
    assert all(failure.fired for failure in failures)


@pytest.mark.parametrize('text', [CUBLAS, NO_ENGINE])
def test_a_broken_installation_reaches_the_user(train, text):
    fault = faults.Inject('backbone.1.0', {1}, raising(text))
    with pytest.raises(RuntimeError) as raised:
        train('toy', [dict(type='GuardHook'), fault])
    assert type(raised.value) is RuntimeError and str(raised.value) == text


def test_it_does_so_even_if_the_stock_step_fills_the_card(train):
    _, peak = card.with_peak(lambda: train('toy', **TOY).weights)
    fault = faults.Inject('head', {1}, raising(CUBLAS), backward=True)
    with card.of_size(1.1 * peak), pytest.raises(RuntimeError) as raised:
        train('toy', [dict(type='AutoBatchHook'), fault], **TOY)
    assert type(raised.value) is RuntimeError and str(raised.value) == CUBLAS


@pytest.mark.parametrize('failures', [1, 100])
def test_validation_gives_a_library_one_more_try(train, failures):
    left = [CUBLAS] * failures

    def fail(*_):
        if left:
            raise RuntimeError(left.pop())

    add_fault = Call(before_val=lambda runner: runner.model.register_forward_pre_hook(fail))
    with pytest.raises(RuntimeError, match=r'^CUDA error') if failures > 1 else nullcontext():
        train('toy', [dict(type='AutoBatchHook'), add_fault], iters=1, val=dict(length=2))
    assert len(left) == max(0, failures - 2)
