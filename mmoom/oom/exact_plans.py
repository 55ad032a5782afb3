"""A model's exact plans, and which of them a batch is expected to need."""

from __future__ import annotations

import logging
import math
from typing import Sequence

import torch

from mmoom.diagnose.allocator import Reading
from mmoom.memory.budget import Budget
from mmoom.memory.host_copies import is_apart_from_host
from mmoom.memory.link_speed import Speeds, measure_speeds
from mmoom.oom.estimate import Estimate, estimate
from mmoom.oom.plan import Plan
from mmoom.oom.planner import candidates
from mmoom.oom.profile import Call
from mmoom.oom.rescues.choose_blocks import Unfit, choose_exact_plans, heaviest_modules
from mmoom.oom.rescues.loss_weights import Normalisers
from mmoom.oom.rescues.offload import Offloader
from mmoom.oom.rescues.split import Measurer
from mmoom.step.context import RunContext
from mmoom.step.recipe import Outcome
from mmoom.step.transaction import Transaction
from mmoom.utils.tensors import bytes_of

# A profile doesn't see the loss's temporaries, nor tensors that skip a few layers.
_UNSEEN = 1.08
# Too many parts would change the update more than is needed, so a failed split is the lesser harm.
_HOPE_FOR_A_SPLIT = 0.85
_MOST_ESTIMATES = 10_000
_SHARE_FOR_MEASURING = 0.25  # of the device's free memory


class ExactPlans:
    """`plans` is None until memory runs out. Ranks share the plans, but not their estimates."""

    def __init__(self, context: RunContext, budget: Budget, offloader: Offloader) -> None:
        self.plans: list[Plan] | None = None
        self.splits_exactly = False
        self.activations: dict[str, int] = {}
        self._context, self._budget, self._offloader = context, budget, offloader
        self._profile: tuple[Call, int] | None = None  # and its pixels
        self._has_looked = False
        self._unfit = Unfit()
        self._stated_limit = math.inf
        # The lowest estimate that failed, by the count of parts. What it misses shrinks in a split.
        self._too_much: dict[int, float] = {}
        self._estimates: dict[tuple[int, int, int], Estimate] = {}

    def candidates(self, size: int) -> list[Plan]:
        return candidates(self.plans or [], size, self.splits_exactly)

    def find(self, step: Transaction, measurer: Measurer, size: int, pixels: int) -> None:
        """After a resume the plans are known, but the profile is needed for their estimates."""
        if self._has_looked or not (profiled := measurer.profile(step, size)):
            return
        root, count, profiled_pixels = profiled
        self._profile, self._has_looked = (root, max(profiled_pixels, 1)), True
        self._estimates.clear()
        samples, context = len(step.work.batch.loads()), self._context
        found: list[Plan] = []
        splits_exactly = False
        with context.journal.optional('plan which blocks to recompute'):
            self.activations = {k: n * samples // count for k, n in heaviest_modules(root).items()}
            scale = pixels / self._profile[1] if is_apart_from_host(context.device) else None
            speeds = (
                self._measure_speeds(root.interior * scale) if scale and not self.plans else None
            )
            found = self.plans or choose_exact_plans(root, samples, self._unfit, scale, speeds)
            # The parts then share the whole batch's count of positives.
            splits_exactly = root.separable and bool(Normalisers(context.model).losses)
        if self.plans is None:
            self.plans, self.splits_exactly = context.peers.gather((found, splits_exactly))[0]

    def leave_out_unfit_blocks(self, outcome: Outcome) -> None:
        for fault in outcome.culprits:
            unfit = self._unfit.to_chunk if fault.where == 'chunks' else self._unfit.to_recompute
            unfit.update(fault.names)
            self._context.journal.say(f'{fault.text}, so plans leave it out.', logging.DEBUG)
        self.plans, self._has_looked = None, False

    def fitting(
        self, plans: Sequence[Plan], pixels: int, trusts_failures: bool = True
    ) -> list[bool]:
        """Is each plan expected to fit now? With no profile, all are."""
        if self._profile is None:
            return [True] * len(plans)
        too_much, limit = (
            (self._too_much, self._stated_limit) if trusts_failures else ({}, math.inf)
        )
        room, host_room = self._room(limit), self._offloader.host_room()

        def fits(plan: Plan) -> bool:
            peak, saved = self._estimate(plan, pixels)
            moved = 0 if plan.on_device is None else saved - plan.on_device
            margin = _UNSEEN if plan.parts == 1 else _HOPE_FOR_A_SPLIT
            is_untried = peak < too_much.get(plan.parts, math.inf)
            return is_untried and peak * margin <= room and moved <= host_room

        return list(map(fits, plans))

    def note_failure(self, plan: Plan, pixels: int, reading: Reading | None) -> None:
        """Old torch can't be asked for the cap that a user has set, but its error tells it."""
        self._stated_limit = (reading and reading.allowed) or math.inf
        if self._profile is not None:
            peak = self._estimate(plan, pixels).peak
            self._too_much[plan.parts] = min(self._too_much.get(plan.parts, math.inf), peak)

    def note_success(self, plan: Plan, pixels: int) -> None:
        too_much = self._too_much.get(plan.parts, math.inf)
        if self._profile is not None and self._estimate(plan, pixels).peak >= too_much:
            self._too_much, self._stated_limit = {}, math.inf

    def _measure_speeds(self, saved: float) -> Speeds | None:
        with self._context.journal.optional('measure the link to the host'):
            room = min(saved, self._room(self._stated_limit) * _SHARE_FOR_MEASURING)
            return measure_speeds(self._context.device, room)
        return None

    def _room(self, stated_limit: float) -> float:
        optimizer = self._context.optimizer
        state = bytes_of(optimizer.state)
        room = min(self._budget.capacity() - self._budget.in_use(), stated_limit - state)
        # The next step also has the optimizer's state.
        copies = 1 if isinstance(optimizer, torch.optim.SGD) else 2
        return room if optimizer.state else room - copies * self._gradient_bytes()

    def _gradient_bytes(self) -> int:
        return bytes_of([p for p in self._context.parameters() if p.requires_grad])

    def _estimate(self, plan: Plan, pixels: int) -> Estimate:
        assert self._profile is not None
        root, profiled_pixels = self._profile
        key = plan.depth, plan.parts, pixels
        if key not in self._estimates:
            if len(self._estimates) > _MOST_ESTIMATES:
                self._estimates.clear()
            scale, gradients = max(pixels, 1) / profiled_pixels / plan.parts, self._gradient_bytes()
            is_held = plan.parts > 1  # the earlier parts' gradients are there all the time
            peak, saved = estimate(
                root, plan.recompute, plan.on_device, scale, gradients * (not is_held)
            )
            self._estimates[key] = Estimate(peak + gradients * is_held, saved)
        return self._estimates[key]
