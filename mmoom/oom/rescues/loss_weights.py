"""Make the losses of a batch's parts add up to the loss of the whole batch."""

from __future__ import annotations

import inspect
import math
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Collection, ContextManager, Dict, Iterator, List, Sequence

import torch
from torch import Tensor, nn

from mmoom.step.monitor import Check, Monitor
from mmoom.step.recipe import Fault, Loss, Status
from mmoom.utils.models import eager_modules
from mmoom.utils.patching import patched, wrapped_forwards

Factors = Dict[str, List[float]]  # a loss module's `avg_factor` at each of its calls


def growth(loss: float, loss_of_twice_as_many: float) -> float | None:
    """The power of the batch size that a loss grows with, or None if these samples can't tell.

    It is 0 for a mean and 1 for a sum. It is 1 higher while a normaliser is clamped from below,
    and between 1 and 2 if a sum is clamped only for the smaller batch. Other fractions are noise.
    """
    ratio = loss_of_twice_as_many / loss if loss else math.nan
    if not 0 < ratio < math.inf:
        return None
    power = min(max(math.log2(ratio), 0), 2)
    return power if 1.2 < power < 1.8 else round(power)


def weight_for(share: float, power: float) -> float:
    """What to multiply the loss of a part with `share` of the samples by, given its `growth`."""
    if 1 < power < 2:  # the clamp ends within one doubling, and the loss is a plain sum from there
        return 2 ** (power - 1)
    return share ** (1 - power)


def with_factor(kwargs: dict[str, Any], factor: float) -> dict[str, Any]:
    """A loss that was given its `avg_factor` as a tensor may need one."""
    if isinstance(own := kwargs['avg_factor'], Tensor):
        dtype = torch.promote_types(own.dtype, torch.float32)
        return {**kwargs, 'avg_factor': torch.full_like(own, factor, dtype=dtype)}
    return {**kwargs, 'avg_factor': factor}


def for_part(
    forward: Callable[..., Any], args: Any, kwargs: Any, count: float, share: float
) -> Any:
    """Divide a sum by a `share` of the `count`. The loss gets all of it, since it may clamp it."""
    result = forward(*args, **with_factor(kwargs, count))
    return result / share if is_scalar(result) else result


def is_scalar(result: Any) -> bool:
    return isinstance(result, Tensor) and result.numel() == 1


class Normalisers:
    """OpenMMLab's losses divide by an `avg_factor`, such as the batch's number of positives.

    A part would use its own count. Giving it its share of the whole batch's makes the sum exact.
    """

    def __init__(self, model: nn.Module) -> None:
        self.losses = {
            name: module
            for name, module in eager_modules(model).items()
            if 'avg_factor' in inspect.signature(type(module).forward).parameters
        }

    def recorded(self, factors: Factors) -> ContextManager[None]:
        def call(name: str, _: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if kwargs.get('avg_factor') is not None:
                factors.setdefault(name, []).append(float(kwargs['avg_factor']))
            return forward(*args, **kwargs)

        return wrapped_forwards(self.losses, call)

    @contextmanager
    def shared(
        self, parts: Sequence[Factors], share: float, sums: Collection[str]
    ) -> Iterator[None]:
        """For a part that has `share` of the samples, given what every part recorded.

        `sums`: the modules that were shown to divide a sum by one count. While each part has just
        one, their calls need no pairing, so a part without positives may leave some out.
        """
        counts = [{factor for calls in part.values() for factor in calls} for part in parts]
        has_one = all(len(one) == 1 for one in counts) and any(one != {1} for one in counts)

        def call(name: str, loss: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if (own := kwargs.get('avg_factor')) is None:
                return forward(*args, **kwargs)
            paired, loss.mmoom_factors = loss.mmoom_factors[:1], loss.mmoom_factors[1:]
            if getattr(own, 'requires_grad', False):  # a number has none
                return forward(*args, **kwargs)
            if has_one and name in sums:
                return for_part(forward, args, kwargs, sum(map(max, counts)), share)
            return forward(*args, **(with_factor(kwargs, paired[0]) if paired else kwargs))

        with ExitStack() as stack:
            for name, loss in self.losses.items():
                calls = [part.get(name, []) for part in parts]
                # A constant 1 means that the head divides later. Unequal calls can't be paired.
                usable = len(set(map(len, calls))) == 1 and any(f != 1 for c in calls for f in c)
                factors = [share * sum(column) for column in zip(*calls)] if usable else []
                # Kept on the module, so that a recomputed block finds them as they were.
                stack.enter_context(patched(loss, 'mmoom_factors', factors))
            with wrapped_forwards(self.losses, call):
                yield


class NothingToCount(Monitor):
    """Watches a split that has no counting pass, since no loss module was seen to get a count."""

    FAULT = Fault(Status.INEXACT, 'count', text='a loss now has an avg_factor')

    def __init__(self, normalisers: Normalisers) -> None:
        self._normalisers = normalisers
        self._factors: Factors = {}

    def around_passes(self) -> ContextManager[None]:
        return self._normalisers.recorded(self._factors)

    def after_forward(self, losses: Sequence[Loss]) -> Check | None:
        has_count = any(one != 1 for factors in self._factors.values() for one in factors)
        return Check([], lambda _: self.FAULT) if has_count else None
