"""Check the loss, the gradients, the buffers and the weights for non-finite values."""

from __future__ import annotations

import math
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ContextManager, Iterator, Sequence

import torch
from torch import Tensor, nn

from mmoom.memory.allocation_errors import is_out_of_memory, with_second_try
from mmoom.nonfinite.exceptions import is_suspect
from mmoom.nonfinite.messages import TOO_LARGE
from mmoom.rollback.optimizers import Updater
from mmoom.step.context import RunContext
from mmoom.step.gradient_norm import GradientNorm
from mmoom.step.monitor import Check, Monitor
from mmoom.step.recipe import Fault, Loss, Status
from mmoom.utils.models import autocast_dtype
from mmoom.utils.tensors import (
    floats_in,
    gradients_of,
    group_by_kind,
    has_finite_norm,
    has_plain_floats,
    is_finite,
    is_strided,
    norms_of,
    summed,
    total_norm,
)
from mmoom.utils.torch_patches import vetted_autocast, wrapped_bce
from mmoom.utils.torch_private import BatchNorm, buffer_named, local_shard
from mmoom.utils.trees import tensors_in

_SAFE_NORM = 1e19  # its square is still finite in float32


@dataclass
class Clues:
    """What one step's attempts saw. `suspect` is an error that non-finite values may explain."""

    used_autocast: bool = False
    suspect: Exception | None = None


@dataclass
class NonFiniteMonitor(Monitor):
    context: RunContext
    gradients: GradientNorm
    buffers: BufferCheck
    full_precision: bool = False
    clues: Clues = field(default_factory=Clues)
    _bce_sums: list[Tensor] = field(default_factory=list)

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        def allow_autocast() -> bool:
            self.clues.used_autocast = True
            return not self.full_precision

        # The caller may be inside an autocast region already.
        precision: ContextManager[Any] = nullcontext()
        if self.full_precision:
            precision = torch.autocast(self.context.device.type, enabled=False)
        elif autocast_dtype(self.context.device) is not None:
            self.clues.used_autocast = True
        with wrapped_bce(self._safe_bce), precision, vetted_autocast(allow_autocast):
            yield

    def after_forward(self, losses: Sequence[Loss]) -> Check:
        def judge(values: list[float]) -> Fault | None:
            if all(map(math.isfinite, values)):
                return None
            return Fault(Status.NON_FINITE, 'loss', _non_finite_terms(losses))

        checked = [*(loss.total for loss in losses), *self._bce_sums]
        return Check([summed(values, self.context.device) for values in checked], judge)

    def before_update(self, updater: Updater) -> Check:
        return self._check_with(GradientNorm(self.context, updater))

    def after_backward(self) -> Check:
        return self._check_with(self.gradients)

    def on_error(self, error: Exception) -> Fault | None:
        with self.context.journal.optional('look for non-finite values behind an error'):
            if not is_out_of_memory(error) and with_second_try(lambda: is_suspect(error)):
                self.clues.suspect = error
                return Fault(Status.NON_FINITE)
        return None

    def _check_with(self, size: GradientNorm) -> Check:
        def judge(buffer_norms: list[float]) -> Fault | None:
            if not math.isfinite(sum(buffer_norms)) and (names := self.buffers.newly_non_finite()):
                is_huge = is_finite(attrgetter(names[0])(self.context.model))
                return Fault(Status.NON_FINITE, 'buffers', names, TOO_LARGE if is_huge else '')
            if size.norm < _SAFE_NORM * size.scale:
                return None
            gradients = gradients_of(size.holders())
            if all(has_finite_norm(gradient, size.scale) for gradient in gradients):
                return None
            # A GradScaler drops only non-finite gradients, and would apply huge ones.
            if all(map(is_finite, gradients)):
                return Fault(Status.NON_FINITE, 'gradients', text=TOO_LARGE)
            status = Status.OVERFLOW if size.is_scaled else Status.NON_FINITE
            return Fault(status, 'gradients')

        norms = norms_of(self.buffers.groups(), self.context.device)
        return Check(norms, judge, after=[size.check()])

    def _safe_bce(self, kernel: Any, input: Tensor, target: Tensor, *args: Any, **kw: Any) -> Any:
        """On CUDA a NaN here is a device-side assert, after which the process can't use the GPU.

        So non-finite arguments are replaced, with no host sync. Their sum shows that they were.
        """
        if type(input) is not Tensor or not target.is_floating_point():  # as when compiling
            return kernel(input, target, *args, **kw)
        self._bce_sums.append((input.detach() + target.detach()).sum(dtype=torch.float32))
        return kernel(input.nan_to_num(0.5, 1, 0), target.nan_to_num(0.5, 1, 0), *args, **kw)


class BufferCheck:
    """It lasts for the run, to remember which buffers are non-finite on purpose, such as masks."""

    def __init__(self, context: RunContext) -> None:
        self._model, self._buffers = context.model, context.state.buffers
        self._masks: set[tuple[nn.Module, str]] = set()
        self._layout: object = None
        self._groups: list[list[Tensor]] = []

    def groups(self) -> list[list[Tensor]]:
        """The buffers that should be finite. Finding them is slow, so the answer is kept."""
        layout = self._buffers.layout
        if layout is not self._layout or not layout.none_was_rebound():
            places = (place[:2] for group in layout.groups for place in group)
            found = (buffer_named(*place) for place in places if place not in self._masks)
            self._groups = group_by_kind(b for b in found if b is not None and _is_checked(b))
            # A rollback may bind the old buffers again.
            self._layout = layout if layout.none_was_rebound() else None
        return self._groups

    def newly_non_finite(self) -> list[str]:
        prefixes = {module: name for name, module in self._model.named_modules()}
        names, masks = [], set()
        for (module, name, _, _), before in self._buffers.saved():
            now = buffer_named(module, name)
            if now is not None and _is_checked(now) and not has_finite_norm(now):
                # An attention mask that is built on first use has only negative infinities.
                if has_finite_norm(before) and not has_finite_norm(floats_in(now)[0].clamp(min=0)):
                    names.append(f'{prefixes.get(module, "")}.{name}'.lstrip('.'))
                else:
                    masks.add((module, name))
        if not names:
            self._masks |= masks
            self._layout = None
        return names


@torch.no_grad()
def non_finite_weights(model: nn.Module, device: torch.device) -> list[str]:
    """Names of non-finite parameters and BatchNorm statistics.

    Other buffers, and infinities in frozen parameters, can be masks or sentinels.
    """
    named: list[tuple[str, Tensor]] = list(model.named_parameters())
    for prefix, module in model.named_modules():
        if isinstance(module, BatchNorm):
            named += module.named_buffers(prefix, recurse=False)
    named = [(name, one) for name, one in named if _is_checked(local_shard(one))]
    if math.isfinite(total_norm((local_shard(one) for _, one in named), device)):
        return []
    return [name for name, tensor in named if _is_bad_weight(tensor)]


def _is_checked(tensor: Tensor) -> bool:
    return has_plain_floats(tensor) or (is_strided(tensor) and tensor.is_complex())


def _is_bad_weight(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return bool(local_shard(tensor).isnan().any())
    return not is_finite(tensor)


def _non_finite_terms(losses: Sequence[Loss]) -> list[str]:
    names = [
        name
        for loss in losses
        for name, value in loss.terms.items()
        if name != 'loss' and not all(tensor.isfinite().all() for tensor in tensors_in(value))
    ]
    return list(dict.fromkeys(names))
