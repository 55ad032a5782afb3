"""Runs each CPU kernel for the device, by CUDA's rules on devices, syncs and asserts."""

from __future__ import annotations

import functools
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from tests.support.simulated_cuda import transfers
from tests.support.simulated_cuda.cuda_only import KERNELS as CUDA_ONLY
from tests.support.simulated_cuda.state import DEVICE, state
from tests.support.simulated_cuda.storage import (
    CPU_KEYS,
    map_tensors,
    new_tensor,
    on_device,
    on_host,
    point,
    uses_of,
)
from tests.support.simulated_cuda.streams import current_stream, timeline


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names('view as_strided _reshape_alias unfold view_as_real view_as_complex is_set_to set_')
_SYNCING = _names(
    '_local_scalar_dense nonzero masked_select equal _unique _unique2 unique_dim '
    'unique_consecutive bincount repeat_interleave'
)
_INDEXING = _names('index index_put index_put_ _index_put_impl_')
# On CUDA these check their values inside the kernel.
_ASSERTING = _INDEXING | _names(
    'binary_cross_entropy gather scatter scatter_ scatter_add scatter_add_ index_select index_add '
    'index_add_ multinomial nll_loss_forward nll_loss2d_forward _assert_async take'
)
_ASSERT_WORDS = ('out of bounds', 'out of range', 'between 0 and 1', 'probability')
# torch has no kernel under the CPU's key for these.
_WITHOUT_CPU_KERNEL = _names(
    'convolution convolution_backward copy_ native_layer_norm native_group_norm'
) | set(CUDA_ONLY)
# Other composites run as composites. These would need five temporaries that CUDA doesn't.
_FUSED = _names('silu_backward mish_backward')

_LIBRARY = torch.library.Library('aten', 'IMPL')


class _Kernel:
    def __init__(self, operator: Any, name: str, compute: Callable[..., Any]) -> None:
        self._name, self._compute = name, compute
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self._takes_host_scalars = (
            torch.Tag.pointwise in operator.tags or name == 'where' or name.endswith('_')
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _Call()
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():  # noqa: SIM117
                with torch._C._DisableTorchDispatch():
                    return self._run(call, args, kwargs)
        finally:  # a traceback must not keep tensors that C++ frames would have freed
            call.clear()

    def _run(self, call: _Call, args: Any, kwargs: Any) -> Any:
        state.require_working()
        if state.before_kernel:
            state.before_kernel(self._name)
        host_args = map_tensors(call.to_host, args)
        host_kwargs = {key: map_tensors(call.to_host, value) for key, value in kwargs.items()}
        if host_kwargs.get('device') is not None:
            host_kwargs['device'] = torch.device('cpu')
        self._check_devices(args, call.host_tensors)
        if syncs := self._syncs(args, call.host_tensors):
            state.note_sync()
        for tensor in call.host_tensors if timeline.races is not None else ():
            transfers.deliver_for(tensor, current_stream())
        try:
            with _device_generator() if self._is_random else nullcontext():
                result = self._compute(*host_args, **host_kwargs)
        except (IndexError, RuntimeError) as error:
            if self._name in _ASSERTING and any(word in str(error) for word in _ASSERT_WORDS):
                state.failed_assert = f'{self._name}: {error}'
                state.require_working()
            raise
        call.follow_resizes()
        result = map_tensors(call.to_device, result)
        if not self._name.startswith('empty'):
            self._enqueue(call, args, syncs)
        return result

    def _enqueue(self, call: _Call, args: Any, syncs: bool) -> None:
        stream, read = current_stream(), call.device_tensors()
        is_transfer = self._name == 'copy_' and bool(call.host_tensors)
        if is_transfer:
            stream.run_copy(args[0].nbytes)
        else:
            tensors = [args[1], args[0]] if self._name == 'copy_' else read + call.results
            stream.run_kernel(sum(tensor.nbytes for tensor in tensors))
        if timeline.races is not None:
            for tensors, writes in ((read, False), (call.results, True)):
                for uses in filter(None, map(uses_of, tensors)):
                    uses.note(stream, self._name, writes)
        # A copy to memory that isn't pinned returns only when it is over.
        is_to_host = is_transfer and not args[0].is_cuda
        if syncs or (is_to_host and not args[0].is_pinned()):
            stream.synchronize()
        elif is_to_host:
            transfers.send(args[0], stream)

    def _check_devices(self, args: Any, host_tensors: list[Tensor]) -> None:
        if self._name == 'copy_' or (self._name in _INDEXING and args[0].is_cuda):
            return
        for tensor in host_tensors:
            is_written = tensor is args[0] and self._name.endswith('_')
            if tensor.dim() or is_written or not self._takes_host_scalars:
                raise RuntimeError(
                    'Expected all tensors to be on the same device, but found at least two '
                    f'devices, {DEVICE} and cpu! (in {self._name})'
                )

    def _syncs(self, args: Any, host_tensors: list[Tensor]) -> bool:
        if self._name == 'copy_':
            non_blocking = len(args) > 2 and args[2]
            return bool(host_tensors and args[0].numel() and not non_blocking)
        if self._name in _INDEXING:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        return self._name in _SYNCING


class _Call:
    """Takes one call's tensors to the host, and its results back."""

    def __init__(self) -> None:
        self.host_tensors: list[Tensor] = []
        self.results: list[Tensor] = []  # those on the device
        self._aliases: list[tuple[Tensor, Tensor]] = []
        self._storages: dict[int, Any] = {}

    def to_host(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            self.host_tensors.append(tensor)
            return tensor
        alias = on_host(tensor)
        self._aliases.append((alias, tensor))
        return alias

    def device_tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._aliases]

    def follow_resizes(self) -> None:
        """`out=` and `resize_` may have moved or reshaped an argument."""
        for alias, tensor in self._aliases:
            host, storage = alias.untyped_storage(), tensor.untyped_storage()
            if host.nbytes() != storage.nbytes() or host.data_ptr() != storage.data_ptr():
                storage = on_device(host)
                point(tensor, storage, alias)
            elif (alias.shape, alias.stride()) != (tensor.shape, tensor.stride()):
                point(tensor, storage, alias)
            self._storages[host._cdata] = storage

    def to_device(self, result: Tensor) -> Tensor:
        for alias, tensor in self._aliases:
            if result is alias:
                self.results.append(tensor)
                return tensor
        if any(result is tensor for tensor in self.host_tensors):
            return result
        host = result.untyped_storage()
        if host._cdata not in self._storages:
            self._storages[host._cdata] = on_device(host)
        self.results.append(new_tensor(self._storages[host._cdata], result))
        return self.results[-1]

    def clear(self) -> None:
        self.results.clear()
        self._aliases.clear()
        self._storages.clear()


@contextmanager
def _device_generator() -> Iterator[None]:
    hosts = torch.get_rng_state()
    torch.set_rng_state(state.rng)
    try:
        yield
    finally:
        state.rng = torch.get_rng_state()
        torch.set_rng_state(hosts)


def install() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition('::')
        name, _, overload = rest.partition('.')
        if namespace != 'aten' or name == '_fused_sdp_choice':
            continue
        if not has_kernel(full_name, 'CPU') and (overload or name not in _WITHOUT_CPU_KERNEL):
            continue
        if has_kernel(full_name, 'CompositeImplicitAutograd') and name not in _FUSED:
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or 'default')
        if name in _VIEWS:
            kernel = functools.partial(operator.redispatch, CPU_KEYS)
        else:
            kernel = _Kernel(
                operator, name, operator if overload else CUDA_ONLY.get(name, operator)
            )
        _LIBRARY.impl(operator, kernel, 'CUDA')
