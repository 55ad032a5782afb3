"""Run a block on a few samples at a time."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Sequence

import torch
from torch import Tensor, nn

from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.host_copies import copy_to_host
from mmoom.utils.models import autocast_dtype
from mmoom.utils.torch_private import outside_modes
from mmoom.utils.trees import leaves, map_tensors, tensors_in

_ROUNDS = 4  # the device may have no room for all of a block's gradients a second time


def run_in_chunks(forward: Callable[..., Any], args: Any, kwargs: Any, chunks: int) -> Any:
    # `chunk` has one backward for all its pieces. A slice would allocate a whole gradient each.
    pieces = {id(tensor): tensor.chunk(chunks) for tensor in tensors_in((args, kwargs))}

    def run(index: int) -> Any:
        args_, kwargs_ = map_tensors(lambda tensor: pieces[id(tensor)][index], (args, kwargs))
        return forward(*args_, **kwargs_)

    outputs = [run(index) for index in range(min(map(len, pieces.values())))]
    columns = {id(column[0]): column for column in zip(*map(tensors_in, outputs))}
    return map_tensors(lambda first: torch.cat(columns[id(first)]), outputs[0])


def is_separable(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Are two samples' results and gradients the same whether they run together or alone?"""
    args, kwargs = map_tensors(_first_two, (args, kwargs))
    try:
        return _forward_is_separable(forward, args, kwargs) and _backward_is_separable(
            module, forward, args, kwargs
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    finally:
        torch.clear_autocast_cache()  # its cast weights belong to graphs that are gone


def _first_two(tensor: Tensor) -> Tensor:
    return tensor[:2].detach().requires_grad_(tensor.requires_grad)


@torch.no_grad()
def _forward_is_separable(forward: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    together = list(leaves(forward(*args, **kwargs)))
    apart = list(leaves(run_in_chunks(forward, args, kwargs, 2)))
    # The shapes and so the kernels are the same, so even a faint influence shows.
    other_args, other_kwargs = map_tensors(_with_another_second, (args, kwargs))
    beside_another = tensors_in(forward(*other_args, **other_kwargs))
    return (
        len(together) == len(apart)
        and all(map(_is_close, together, apart))
        and all(map(_first_rows_are_equal, tensors_in(together), beside_another))
    )


@torch.enable_grad()
def _backward_is_separable(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> bool:
    """A backward can depend on the batch where its forward doesn't, as in learnt quantisation."""
    inputs = [
        one for one in (*tensors_in((args, kwargs)), *module.parameters()) if one.requires_grad
    ]

    def gradients(start: int, end: int) -> list[Tensor]:
        torch.clear_autocast_cache()  # weights cast under no_grad would get no gradient
        some_args, some_kwargs = map_tensors(lambda tensor: tensor[start:end], (args, kwargs))
        with _saving_on_host():  # two samples' activations may be more than the device has room for
            outputs = [t for t in tensors_in(forward(*some_args, **some_kwargs)) if t.requires_grad]
        patterns = [_pattern(output, start) for output in outputs]
        found: list[Tensor] = []
        for first in range(min(_ROUNDS, len(inputs)) if outputs else 0):
            some = inputs[first::_ROUNDS]
            found += _on_host(torch.autograd.grad(outputs, some, patterns, True, allow_unused=True))
        return found

    if not inputs:
        return True
    together, first, second = gradients(0, 2), gradients(0, 1), gradients(1, 2)
    with outside_modes():
        apart = list(map(torch.add, first, second))
        # Some gradients are 0 but for rounding, such as that of the keys' bias in attention.
        floor = max((float(one.abs().max()) for one in together if one.numel()), default=0) / 100
        are_close = [_is_close(*pair, floor, inputs[0].device) for pair in zip(together, apart)]
    return len(together) == len(apart) and all(are_close)


def _on_host(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    with outside_modes():
        return [one.to_dense().to('cpu', copy=True) for one in gradients if one is not None]


def _saving_on_host() -> ContextManager[None]:
    """Not in pinned memory, which torch would keep long after this one test."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (copy_to_host(tensor, pin=False) if tensor.dim() else tensor, tensor.device),
        lambda saved: saved[0].to(saved[1]),
    )


def _pattern(output: Tensor, first_row: int) -> Tensor:
    """A gradient for these rows. It looks random, but takes nothing from a generator."""
    start = first_row * output[0].numel()
    steps = torch.arange(start, start + output.numel(), dtype=torch.float32, device=output.device)
    return steps.cos_().add_(0.25).view(output.shape).to(output.dtype)


def _with_another_second(tensor: Tensor) -> Tensor:
    tensor = tensor.clone()
    if tensor.is_floating_point():
        tensor[1] = 8 * tensor[1].nan_to_num(0, 0, 0) + 1
    return tensor


def _first_rows_are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one[:1].nan_to_num(), other[:1].nan_to_num())


def _is_close(one: Any, other: Any, floor: float = 0, device: torch.device | None = None) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and one == other
    if one.shape != other.shape or not one.is_floating_point() or not one.numel():
        return torch.equal(one, other)
    # Accelerators choose kernels by batch size, and may round to ten bits (TF32) or eight.
    device = device or one.device
    is_precise = device.type == 'cpu' and one.element_size() >= 4 and not autocast_dtype(device)
    tolerance = 1e-4 if is_precise else 2e-2
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return bool((one - other).abs().max() <= tolerance * max(float(one.abs().max()), floor))
