"""Stands in for mmcv's compiled operators where only mmcv-lite is installed.

It has what the narrowed mmdet models need. NMS and RoIAlign are torchvision's, run on the host,
where they are repeatable and the simulated device can reach them.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from typing import Any, Callable, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor


def install_if_missing() -> None:
    mmcv = importlib.util.find_spec('mmcv')
    if mmcv and not importlib.machinery.PathFinder.find_spec(
        '_ext', mmcv.submodule_search_locations
    ):
        sys.modules['mmcv._ext'] = sys.modules[__name__]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int = 0) -> Tensor:
    assert offset == 0
    kept = _torchvision().nms(boxes.float().cpu(), scores.float().cpu(), iou_threshold)
    return kept.to(boxes.device)


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """mmdet calls it only on a GPU."""
    assert not weight.numel()
    is_target, margin = _margins(logits, labels)
    balance = torch.where(is_target, alpha, 1 - alpha)
    output.copy_(-balance * (-margin).sigmoid() ** gamma * F.logsigmoid(margin))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, gradient: Tensor, gamma: float, alpha: float
) -> None:
    is_target, margin = _margins(logits, labels)
    miss = (-margin).sigmoid()
    slope = miss**gamma * (gamma * (1 - miss) * F.logsigmoid(margin) - miss)
    gradient.copy_(torch.where(is_target, alpha, alpha - 1) * slope)


def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *_: Any, **how: Any) -> None:
    assert how['pool_mode'] == 1  # average
    output.copy_(_roi_align(_torchvision().roi_align, features, rois, (), how))


def roi_align_backward(
    gradient: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, output: Tensor, **how: Any
) -> None:
    output.copy_(_roi_align(_torchvision()._roi_align_backward, gradient, rois, output.shape, how))


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """mmcv checks at import that every operator exists."""
    if name.startswith('__'):
        raise AttributeError(name)

    def missing(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f'{name} needs the compiled mmcv, and not mmcv-lite.')

    return missing


def _margins(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    is_target = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return is_target, torch.where(is_target, logits.float(), -logits.float())


def _roi_align(kernel: Any, values: Tensor, rois: Tensor, shape: Any, how: Any) -> Tensor:
    grid = how['spatial_scale'], how['aligned_height'], how['aligned_width']
    sampling = how['sampling_ratio'], how['aligned']
    return kernel(values.cpu().float(), rois.cpu().float(), *grid, *shape, *sampling)


def _torchvision() -> Any:
    importlib.import_module('torchvision')  # which registers its operators
    return torch.ops.torchvision
