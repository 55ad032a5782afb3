"""split_on_oom."""

from __future__ import annotations

import functools
import logging
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmoom.errors import TrainingStopped
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.journal import Journal
from mmoom.oom.evaluation import Evaluator, Inference
from mmoom.step.work import Part


def split_on_oom(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an inference function, so that it runs its batch in parts when memory runs out.

    Each argument must have one row or item per sample, or be a plain value, and so must each
    result. The function must treat samples independently, as a model in eval mode does.
    """
    owner = getattr(function, '__self__', function)
    journal = Journal(logging.getLogger('mmoom'), None)
    journal.phase = getattr(function, '__qualname__', type(function).__name__)
    evaluator = Evaluator(
        owner if isinstance(owner, nn.Module) else nn.Module(), journal, may_move=False
    )

    @functools.wraps(function, updated=())
    def splitting(*args: Any, **kwargs: Any) -> Any:
        journal.iteration += 1
        return evaluator(_Call(function, Arguments(args, kwargs)))

    return splitting


class _Call(Inference):
    def __init__(self, function: Callable[..., Any], batch: Arguments) -> None:
        self.batch: Arguments = batch
        self._function = function

    def run(self, part: Part) -> Any:
        args, kwargs = self.batch.select(part.samples)
        return self._function(*args, **kwargs)

    def join(self, outputs: Sequence[Any], parts: Sequence[Part]) -> Any:
        return _join(outputs, [len(part.samples or ()) for part in parts])


def _join(results: Sequence[Any], sizes: Sequence[int]) -> Any:
    first = results[0]
    if _has_rows(results, sizes):
        return torch.cat(list(results)) if isinstance(first, Tensor) else np.concatenate(results)
    if isinstance(first, dict):
        return type(first)(**{key: _join([one[key] for one in results], sizes) for key in first})
    if isinstance(first, (list, tuple)):
        by_sample = isinstance(first, list) and list(map(len, results)) == list(sizes)
        columns = list(zip(*results)) if len(set(map(len, results))) == 1 else None
        if by_sample and not (columns and all(_has_rows(column, sizes) for column in columns)):
            return [item for one in results for item in one]
        if columns is not None and not by_sample:
            joined = [_join(column, sizes) for column in columns]
            return type(first)(*joined) if hasattr(first, '_fields') else type(first)(joined)
    if first is None:
        return None
    raise TrainingStopped(
        f"The batch ran in parts, but it isn't clear how to join the {type(first).__name__} that "
        'each returned. Return tensors with one row a sample, or a list with one item a sample.'
    )


def _has_rows(results: Sequence[Any], sizes: Sequence[int]) -> bool:
    arrays = all(isinstance(one, (Tensor, np.ndarray)) for one in results)
    return arrays and [one.shape[:1] for one in results] == [(size,) for size in sizes]
