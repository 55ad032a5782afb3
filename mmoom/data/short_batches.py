"""Make each rank's batch from the samples that remain."""

from __future__ import annotations

import functools
from itertools import cycle, islice
from typing import Sequence

import torch

from mmoom.batch.base import Part
from mmoom.data.index_checks import IndexChecks
from mmoom.distributed import traffic
from mmoom.step.context import RunContext
from mmoom.step.lone_values import lone_values_allowed
from mmoom.step.recipe import Recipe, Status, Until
from mmoom.step.transaction import Transaction


class ShortBatches:
    """All ranks call it together. Sound samples are repeated only where a short batch can't run."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._peers = context, context.peers
        self._takes: dict[tuple[int, int], bool] = {}

    def keep(self, step: Transaction, rows: Sequence[int], length: int, full: int) -> bool:
        """Keep these of the batch's `length` samples. It was meant to have `full` of them.

        Returns whether there is a batch to train on.
        """
        batch, peers = step.work.batch, self._peers
        is_as_given = 0 < len(rows) == length
        can_be_cut = not rows or (batch.is_understood and batch.size == length)
        if not can_be_cut and peers.size == 1:
            return is_as_given
        everyones = peers.gather((len(rows), full, can_be_cut))
        counts = [count for count, _, _ in everyones]
        if not any(counts) or not all(can for _, _, can in everyones):
            return False
        if rows and not is_as_given:
            step.use(batch.only(rows))
        if not all(counts):  # a rank with no sample must still take part in the update
            donor = counts.index(max(counts))
            data = traffic.shared(peers, donor, step.work.batch.data, self._context.device)
            if data is None:
                return False
            if not rows:
                step.use(batch.holding(data))
        largest = max(size for _, size, _ in everyones)
        short = sorted({count for count, size, _ in everyones if 0 < count < size})
        if not all(self._takes_short(step, size, largest) for size in short):
            step.use(step.work.batch.only(_repeated(step, full)))
        return True

    def _takes_short(self, step: Transaction, size: int, full: int) -> bool:
        """A model may assert its batch size, or gather tensors of that size from all ranks."""
        if (size, full) not in self._takes:
            short = self._collectives_with(step, size)
            is_alone = self._peers.size == 1
            whole = short if is_alone and short is not None else self._collectives_with(step, full)
            if whole is None:  # it fails for another reason, which may be gone next time
                return is_alone
            differs = short != whole or traffic.UNKNOWN_SIZE in whole
            self._takes[size, full] = not self._peers.highest(differs)[0]
        return self._takes[size, full]

    def _collectives_with(self, step: Transaction, size: int) -> list[int] | None:
        """Their sizes in a forward pass on so many samples, or None if it fails."""
        for has_gradients in (False, True):  # some losses need them
            sizes: list[int] = []
            recording = functools.partial(traffic.recorded, self._peers, sizes)
            contexts = (
                functools.partial(torch.set_grad_enabled, has_gradients),
                functools.partial(lone_values_allowed, self._context.model),
                IndexChecks,  # the other samples' targets are not checked yet
            )
            part = Part(_repeated(step, size), context=recording)
            if step.attempt(Recipe([part], Until.LOSS, contexts=contexts)).status is Status.HEALTHY:
                return sizes
        return None


def _repeated(step: Transaction, count: int) -> list[int]:
    return list(islice(cycle(range(step.work.batch.size)), count))
