"""Keep a split batch's images on the host, so that the device holds only the running part's."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from mmoom.memory.host_copies import copy_to_host
from mmoom.utils.tensors import is_strided


class Waiting:
    """`data` is a preprocessed batch. Only its `inputs` move, and only if they are one tensor."""

    def __init__(self, data: Any) -> None:
        self.data, self._device = data, None
        inputs = data.get('inputs') if type(data) is dict else None
        if isinstance(inputs, Tensor) and is_strided(inputs) and not inputs.requires_grad:
            self.data, self._device = dict(data, inputs=copy_to_host(inputs)), inputs.device
            if inputs.is_cuda:
                torch.cuda.synchronize(inputs.device)

    def part(self, select: Callable[[Any], Any]) -> Any:
        part = select(self.data)
        if self._device is not None:
            part['inputs'] = part['inputs'].to(self._device, non_blocking=True, copy=True)
        return part
