"""The private torch names that the guarded step reads. A test fails if torch changes one."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from mmoom.utils.patching import patched

__all__ = ['BatchNorm']

BUFFERS = '_buffers'
_TABLES = ('_parameters', BUFFERS, '_modules')
_HOOK_TABLES = ('_forward_hooks', '_forward_pre_hooks', '_backward_hooks')
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {'training'}
_IS_TORCH_1 = torch.__version__.startswith('1.')
# Older torch has foreach kernels only for some devices, and Apple's MPS is not among them.
_FOREACH_RUNS_ANYWHERE = all(
    torch._C._dispatch_has_kernel_for_dispatch_key(name, 'CompositeExplicitAutograd')
    for name in ('aten::_foreach_norm.Scalar', 'aten::_foreach_mul.Scalar')
)


class OperatorMode(TorchDispatchMode):
    """Sends each operator through `dispatch`, with workarounds for torch 1.13's mode bugs."""

    def __init__(self) -> None:
        super().__init__()
        self._workarounds = ExitStack()

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.dispatch(func, args, kwargs or {})
        if func is torch.ops.aten.detach.default and not isinstance(result, Tensor):
            return torch.tensor(result, dtype=args[0].dtype)  # a saved scalar came back as a number
        return result

    def __enter__(self) -> Any:
        if _IS_TORCH_1:
            self._workarounds.enter_context(patched(Tensor, '__new__', _new_outside_modes))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._workarounds.close()


@staticmethod  # type: ignore[misc]
def _new_outside_modes(kind: type, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.Tensor([...])` fails if a mode has seen its result."""
    with outside_modes():
        return torch._C._TensorBase.__new__(kind, *args, **kwargs)


@contextmanager
def outside_modes() -> Iterator[None]:
    guard: Any = torch._C._DisableTorchDispatch()  # on old torch, active until it is deleted
    try:
        with guard if hasattr(guard, '__enter__') else nullcontext():
            yield
    finally:
        del guard


def is_view(operator: Any) -> bool:
    return any(one.alias_info and not one.alias_info.is_write for one in operator._schema.returns)


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    formal = operator._schema.arguments
    given = {**dict(zip((one.name for one in formal), args)), **kwargs}
    return [given.get(one.name) for one in formal if one.alias_info and one.alias_info.is_write]


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, whose own operators may be collectives. Others are whole."""
    return getattr(tensor, '_local_tensor', tensor)


def with_shard(sharded: Any, shard: Tensor) -> Tensor:
    """A DTensor like `sharded`, with another part on this rank."""
    return type(sharded)(shard, sharded._spec, requires_grad=False)


def is_weight(tensor: Tensor) -> bool:
    """A parameter, or a view of one. It also finds those that FSDP gathers during a pass."""
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


@functools.lru_cache(maxsize=None)
def has_cuda_autocast_rule(name: str) -> bool:
    """For the public operator of this name, in any of its forms."""
    operator = None if name.startswith('_') else getattr(torch.ops.aten, name, None)
    forms = operator.overloads() if hasattr(operator, 'overloads') else ()  # type: ignore[union-attr]
    names = (f'aten::{name}' if form == 'default' else f'aten::{name}.{form}' for form in forms)
    return any(
        torch._C._dispatch_has_kernel(one)
        and torch._C._dispatch_has_kernel_for_dispatch_key(one, 'AutocastCUDA')
        for one in names
    )


def version(tensor: Tensor) -> int:
    """A count that rises with each in-place change."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(version, tensors))


def norms(tensors: Sequence[Tensor], order: int = 2) -> Sequence[Tensor]:
    if _takes_foreach(tensors):
        return torch._foreach_norm(list(tensors), order)
    functions: Any = torch._C._VariableFunctions  # torch.norm takes longer to choose than to run
    return [functions.norm(tensor, order) for tensor in tensors]


def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if tensors and _takes_foreach(tensors):
        return torch._foreach_mul(list(tensors), 1)
    return [tensor.clone() for tensor in tensors]


def _takes_foreach(tensors: Sequence[Tensor]) -> bool:
    """Only CUDA has fused kernels. Elsewhere, foreach is a loop."""
    return _FOREACH_RUNS_ANYWHERE or all(tensor.is_cuda for tensor in tensors)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """One new vector with all the values. They must share a device and a dtype."""
    if len(tensors) == 1:  # torch would return a view
        return tensors[0].flatten().clone()
    return torch._utils._flatten_dense_tensors(tensors)


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def buffer_named(module: nn.Module, name: str) -> Tensor | None:
    table = module._buffers
    return table[name] if name in table else None  # noqa: SIM401 (TorchScript's has no `get`)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Its parameters, buffers and plain attributes, without torch's tables and hooks."""
    if isinstance(module, torch.jit.ScriptModule):
        kind = getattr(module, '_concrete_type', None)  # a frozen module has none
        names = kind.get_attributes() if kind else ()
        return {name: getattr(module, name) for name in names}
    plain = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    return {**plain, **module._parameters, **module._buffers}


def module_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts of its parameters, buffers and children. TorchScript has none."""
    return [table for name in _TABLES if isinstance(table := getattr(module, name), dict)]


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [
        table
        for name, table in vars(module).items()
        if '_hooks' in name and name in _MODULE_INTERNALS and isinstance(table, dict)
    ]


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOK_TABLES)


def count_hooks(modules: Iterable[nn.Module]) -> int:
    """On these modules, and on their own parameters."""
    count = 0
    for module in modules:
        count += sum(len(getattr(module, name)) for name in _HOOK_TABLES)
        count += sum(
            len(p._backward_hooks or ()) for p in module._parameters.values() if p is not None
        )
    return count


def storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if hasattr(Tensor, 'untyped_storage') else tensor._storage()


def storage_id(storage: Any) -> int:
    """Unique for as long as the storage, or a weak reference to it, lives."""
    return storage._cdata


def is_shared(storage: Any) -> bool:
    """Does a tensor still use it? No, before torch 2.1 (2.8 without CUDA), which can't tell."""
    count = getattr(torch._C, '_storage_Use_Count', None)
    return count is not None and count(storage._cdata) > 1


def saved_slots(node: Any) -> Iterator[Any]:
    """An autograd node's saved tensors, as objects that have `register_hooks`."""
    for name in (name for name in dir(type(node)) if name.startswith('_raw_saved_')):
        try:
            slots = getattr(node, name)
        except RuntimeError:  # backward has freed them
            continue
        yield from slots if isinstance(slots, tuple) else (slots,)
