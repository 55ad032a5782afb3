"""Evaluation dies in DataParallel's scatter, with a bare "CUDA error: out of memory".

Another process has filled one of the GPUs, so a smaller batch won't help. To run anywhere, this
replays that error. Where there are GPUs, the answer also lists them and names the one that is full.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import nn

import mmoom


class OnAFullGpu(nn.DataParallel):
    def forward(self, *inputs: Any, **kwargs: Any) -> NoReturn:
        self.scatter(inputs, kwargs, self.device_ids)

    def scatter(self, *_: Any) -> NoReturn:
        raise RuntimeError('CUDA error: out of memory')


@torch.no_grad()
def main() -> None:
    predict = mmoom.split_on_oom(OnAFullGpu(nn.Conv2d(3, 8, 3)).eval())
    try:
        predict(torch.randn(8, 3, 32, 32))
    except mmoom.TrainingStopped as error:
        print(error)


if __name__ == '__main__':
    main()
