"""Split without a counting pass, where the whole loss is a sum that is divided by one count.

The parts divide by a provisional count. The last part completes the true one in its forward pass,
and corrects the gradients so far. So the ranks' average, the GradScaler, clipping and all checks
come after the correction, and need not know of it.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from mmoom.batch.base import Part
from mmoom.oom.rescues.comparisons import without_noise
from mmoom.oom.rescues.loss_weights import Normalisers, for_part, is_scalar, with_factor
from mmoom.step.monitor import Check, Monitor
from mmoom.step.recipe import Fault, Loss, Recipe, Status
from mmoom.step.transaction import Transaction
from mmoom.utils.autograd import nodes_behind
from mmoom.utils.patching import wrapped_forwards
from mmoom.utils.tensors import is_strided, summed
from mmoom.utils.torch_private import version

# The loss has changed its form, or only this batch doesn't suit the provisional count.
NOT_SHARED = Fault(Status.INEXACT, 'normaliser', text="the loss's terms don't share one normaliser")
OUT_OF_RANGE = Fault(Status.INEXACT, 'range', text='the provisional normaliser was too far off')
# A count that is too large makes float16 gradients underflow. One that is too small overflows.
_MOST_TOO_LARGE = 4
_TESTED_SAMPLES = 4
_ROUNDING = 1e-3  # a GPU chooses other kernels for another batch size, and may use TF32


class Findings(NamedTuple):
    """counts: some loss module gets an `avg_factor` other than 1, or may.
    shared_by: the loss modules that were shown to be sums over the samples, divided by one count.
    """

    counts: bool = True
    shared_by: frozenset[str] = frozenset()


def examine(
    step: Transaction, recipe: Recipe, normalisers: Normalisers, rows: Sequence[int]
) -> Findings:
    """Compare a few samples together with each alone. All ranks call it, with as many `rows`."""
    peers, samples = step.context.peers, list(rows[:_TESTED_SAMPLES])
    if not normalisers.losses:
        return Findings(counts=False)

    def run(selections: Sequence[Any], given: float | None) -> tuple[_Recording, float | None]:
        recording = _Recording(normalisers, given)
        # One source, so that a sample alone is padded and augmented as it is among the others.
        parts = [Part(samples, its_rows, context=recording.applied) for its_rows in selections]
        quiet = functools.partial(without_noise, step.context.model)
        outcome = step.attempt(recipe.without_gradients(parts).within(quiet))
        return recording, outcome.loss if outcome.status is Status.HEALTHY else None

    together, loss = run([None], None)
    if loss is None and len(samples) > 2:
        samples = samples[:2]
        together, loss = run([None], None)
    if loss is None:
        return Findings()
    count = together.count()
    is_whole = all(together.sums.values()) and _close(loss, sum(together.sums.values()))
    differs, counts = peers.highest(not (count and is_whole), together.factors[0] - {1} != set())
    if differs or not counts:
        return Findings(bool(counts))

    # With another count than the true one, so that a module which ignores it is found out.
    alone, loss = run([[row] for row in range(len(samples))], 2 * count)
    adds_up = all(_close(2 * alone.sums[name], one) for name, one in together.sums.items())
    if peers.highest(loss is None or not adds_up or not _close(alone.count(), count))[0]:
        return Findings()
    return Findings(shared_by=frozenset(together.sums))


class _Recording:
    """Each pass's own `avg_factor`s, and the sum of each module's results over all the passes."""

    def __init__(self, normalisers: Normalisers, given: float | None) -> None:
        self.factors: list[set[float]] = []
        self.sums: Any = Counter()
        self._losses, self._given = normalisers.losses, given

    def count(self) -> float:
        """The sum of the passes' counts, or 0 unless each has exactly one."""
        return sum(map(max, self.factors)) if all(len(one) == 1 for one in self.factors) else 0

    def applied(self) -> Any:
        self.factors.append(set())
        return wrapped_forwards(self._losses, self._call)

    def _call(self, name: str, _: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if kwargs.get('avg_factor') is None:
            return forward(*args, **kwargs)
        self.factors[-1].add(float(kwargs['avg_factor']))
        result = forward(*args, **(with_factor(kwargs, self._given) if self._given else kwargs))
        self.sums[name] += float(result) if is_scalar(result) else math.nan
        return result


class _Call(NamedTuple):
    name: str
    result: Tensor
    version: int


class Provisional(Monitor):
    """Runs one step's parts, and checks in each that the loss still has the form that was tested.

    As everywhere, a part's weight is its share of the samples, and it divides by that share of the
    count. The last part's terms carry a constant that corrects the earlier parts' logged values.
    """

    def __init__(
        self, step: Transaction, normalisers: Normalisers, shared_by: frozenset[str]
    ) -> None:
        self._step = weakref.proxy(step)  # it keeps its last failure, and that has this monitor
        self._losses, self._shared_by = normalisers.losses, shared_by
        self._part, self._is_in_forward = 0, False
        self._calls: list[_Call] = []  # those of the present part
        self._own_factor: Any = None
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._counts: list[float] = []
        self._names: list[str] = []
        self._so_far: list[float] = []  # each call's weighted results, in the earlier parts
        self._fault: Fault | None = None
        self._adds_to_earlier = False
        self._count, self._correction, self._checked = 0.0, 1.0, 0

    @staticmethod
    def suits(step: Transaction, recipe: Recipe) -> bool:
        """A fault must be able to refuse the attempt. A sharded weight hides its gradient."""
        is_usual = recipe.tolerated is Status.HEALTHY and not recipe.is_internal
        return is_usual and all(map(is_strided, step.context.parameters()))

    def applied_to(self, recipe: Recipe) -> Recipe:
        loads = self._step.work.batch.loads()
        instances = [sum(loads[i][1] or 1 for i in part.samples or ()) for part in recipe.parts]
        self._batch_over_first = sum(instances) / instances[0]
        self._shares = [part.share for part in recipe.parts]
        parts = [
            replace(part, weight=part.share, context=functools.partial(self._running, index))
            for index, part in enumerate(recipe.parts)
        ]
        return replace(recipe, parts=parts, monitors=(*recipe.monitors, self))

    def after_forward(self, losses: Sequence[Loss]) -> Check:
        self._is_in_forward = False
        if self._part == 0:  # a step may zero the gradients that it found, just before backward
            pairs = self._step.rollback.gradients.now_and_before()
            self._adds_to_earlier = any(now.any() for now, before in pairs if before is not None)
        calls, (total, terms, _) = self._calls, losses[-1]
        names = [call.name for call in calls]
        if (
            len(losses) != self._part + 1
            or (self._part and names != self._names)
            or any(version(call.result) != call.version for call in calls)
            or not calls
            or _has_other_sources(total, [call.result for call in calls])
        ):
            self._fault = self._fault or NOT_SHARED
        if self._fault:
            return Check([], lambda _: self._fault)

        def judge(values: list[float]) -> Fault | None:
            loss, *results = values
            if not math.isfinite(sum(values)):
                return OUT_OF_RANGE
            if abs(loss - sum(results)) > _ROUNDING * sum(map(abs, results)):
                return NOT_SHARED
            earlier = self._so_far if self._part else [0.0] * len(results)
            share = self._shares[self._part]
            self._names, self._so_far = names, [a + share * b for a, b in zip(earlier, results)]
            self._checked += 1
            calls.clear()
            return None

        scalars = [terms.get('loss', total), *(call.result for call in calls)]
        return Check([summed(one, self._step.context.device) for one in scalars], judge)

    def after_backward(self) -> Check:
        gradients = self._step.gradient_norm

        def judge(_: list[float]) -> Fault | None:
            if self._fault or self._checked != len(self._shares):
                return self._fault or NOT_SHARED
            return None if math.isfinite(gradients.norm) else OUT_OF_RANGE

        return Check([], judge, after=[gradients.check()])

    @contextmanager
    def _running(self, part: int) -> Iterator[None]:
        if part == 0:  # a policy may try the same recipe again
            self._begin_attempt()
        self._part, self._is_in_forward, self._own_factor = part, True, None
        try:
            with wrapped_forwards(self._losses, self._call):
                yield
        finally:
            self._calls.clear()
            self._own_factor = None

    def _call(self, name: str, _: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        factor = kwargs.get('avg_factor')
        if factor is not None and factor is not self._own_factor:  # reading a tensor is a host sync
            self._note_factor(factor)
        if factor is None or self._fault:
            return forward(*args, **kwargs)
        share = self._shares[self._part]
        result = for_part(forward, args, kwargs, self._count, share)
        if not self._is_in_forward:  # a checkpointed block runs again
            return result
        if name not in self._shared_by or not is_scalar(result):
            self._fault = NOT_SHARED
            return result
        if self._correction != 1 and len(self._calls) < len(self._so_far):
            result = result + (self._correction - 1) * self._so_far[len(self._calls)] / share
        self._calls.append(_Call(name, result, version(result)))
        return result

    def _note_factor(self, factor: Any) -> None:
        self._own_factor, count = factor, float(factor)
        is_first = len(self._counts) == self._part
        self._counts += [count] * is_first
        if count != self._counts[-1] or getattr(factor, 'requires_grad', False):
            self._fault = NOT_SHARED
        elif is_first and self._part == 0:
            self._count = max(count, 1) * self._batch_over_first
        elif is_first and self._part == len(self._shares) - 1:
            self._correct(sum(self._counts))

    @torch.no_grad()
    def _correct(self, count: float) -> None:
        """Rescale what this step has added to the gradients, but not what earlier batches left."""
        self._fault = OUT_OF_RANGE  # until all are rescaled, in case the model catches an error
        # Below 1 a loss may clamp the count, and is then no longer divided by it.
        if not max(self._count / _MOST_TOO_LARGE, 1) <= count < math.inf:
            return
        self._correction, self._count = self._count / count, count
        for gradient, earlier in self._step.rollback.gradients.now_and_before():
            gradient.mul_(self._correction)
            if earlier is not None and self._adds_to_earlier:
                gradient.add_(earlier.to(gradient.device), alpha=1 - self._correction)
        self._fault = None


def _has_other_sources(loss: Tensor, results: Sequence[Tensor]) -> bool:
    """Does a gradient pass by the `results`? A term whose value is 0 can still have one."""
    nodes = nodes_behind([loss], {result.grad_fn for result in results})
    return not all(node.next_functions for node in nodes)


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING)
