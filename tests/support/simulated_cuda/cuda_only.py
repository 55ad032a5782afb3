"""Kernels that torch has only for CUDA: SyncBatchNorm's, and softmax from half to float."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

aten = torch.ops.aten


def _batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_elemt(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scaled = (x - _by_channel(mean, x)) * _by_channel(invstd * weight, x)
    return (scaled + _by_channel(bias, x)).to(x.dtype)


def _batch_norm_backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    sum_dy = dy.float().sum(_all_but_channels(x))
    sum_dy_xmu = (dy * (x - _by_channel(mean, x))).sum(_all_but_channels(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def _batch_norm_backward_elemt(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    projection = (x - _by_channel(mean, x)) * _by_channel(invstd**2 * sum_dy_xmu / total, x)
    centred = dy - _by_channel(sum_dy / total, x) - projection
    return (centred * _by_channel(invstd * weight, x)).to(x.dtype)


def _softmax(operator: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return operator(x.float() if half_to_float else x, dim, False)


def _softmax_backward(operator: Any, dy: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return operator(dy, y, dim, dy.dtype).to(dtype)


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (x.dim() - 2))


KERNELS: dict[str, Callable[..., Any]] = dict(
    batch_norm_stats=_batch_norm_stats,
    batch_norm_gather_stats_with_counts=_batch_norm_gather_stats_with_counts,
    batch_norm_elemt=_batch_norm_elemt,
    batch_norm_backward_reduce=_batch_norm_backward_reduce,
    batch_norm_backward_elemt=_batch_norm_backward_elemt,
    _softmax=functools.partial(_softmax, aten._softmax),
    _log_softmax=functools.partial(_softmax, aten._log_softmax),
    _softmax_backward_data=functools.partial(_softmax_backward, aten._softmax_backward_data),
    _log_softmax_backward_data=functools.partial(
        _softmax_backward, aten._log_softmax_backward_data
    ),
)
