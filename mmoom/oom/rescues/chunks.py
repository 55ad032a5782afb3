"""Run a block on a few samples at a time."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.utils.trees import leaves, map_tensors, tensors_in


def run_in_chunks(forward: Callable[..., Any], args: Any, kwargs: Any, chunks: int) -> Any:
    # `chunk` has one backward for all its pieces. A slice would allocate a whole gradient each.
    pieces = {id(tensor): tensor.chunk(chunks) for tensor in tensors_in((args, kwargs))}

    def run(index: int) -> Any:
        args_, kwargs_ = map_tensors(lambda tensor: pieces[id(tensor)][index], (args, kwargs))
        return forward(*args_, **kwargs_)

    outputs = [run(index) for index in range(min(map(len, pieces.values())))]
    columns = {id(column[0]): column for column in zip(*map(tensors_in, outputs))}
    return map_tensors(lambda first: torch.cat(columns[id(first)]), outputs[0])


@torch.no_grad()
def is_separable(forward: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Does one sample's result ignore another sample, and stay the same when it runs alone?"""
    args, kwargs = map_tensors(lambda tensor: tensor[:2], (args, kwargs))
    try:
        together = list(leaves(forward(*args, **kwargs)))
        apart = list(leaves(run_in_chunks(forward, args, kwargs, 2)))
        # The shapes and so the kernels are the same, so even a faint influence shows.
        other_args, other_kwargs = map_tensors(_with_another_second, (args, kwargs))
        beside_another = tensors_in(forward(*other_args, **other_kwargs))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    finally:
        torch.clear_autocast_cache()  # weights cast under no_grad would get no gradient
    return (
        len(together) == len(apart)
        and all(map(_is_close, together, apart))
        and all(map(_first_rows_are_equal, tensors_in(together), beside_another))
    )


def _with_another_second(tensor: Tensor) -> Tensor:
    tensor = tensor.clone()
    if tensor.is_floating_point():
        tensor[1] = 8 * tensor[1].nan_to_num(0, 0, 0) + 1
    return tensor


def _first_rows_are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one[:1].nan_to_num(), other[:1].nan_to_num())


def _is_close(one: Any, other: Any) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and one == other
    if one.shape != other.shape or not one.is_floating_point() or not one.numel():
        return torch.equal(one, other)
    # Accelerators choose kernels by batch size, and may round to ten bits (TF32) or eight.
    tolerance = 1e-4 if one.device.type == 'cpu' and one.element_size() >= 4 else 2e-2
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return bool((one - other).abs().max() <= tolerance * one.abs().max())
