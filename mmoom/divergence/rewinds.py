"""Keep earlier states, tell when the weights have diverged, and go back to one of those states."""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple

from mmoom.divergence.edits import Edits
from mmoom.divergence.history import FEWEST, History, exceeds
from mmoom.divergence.kept_states import KeptState, KeptStates
from mmoom.divergence.slow_rise import DIVERGED, RUINED, Losses, SlowRise
from mmoom.divergence.trials import HARM, Trials
from mmoom.memory.allocation_errors import with_second_try
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.step.context import RunContext
from mmoom.step.monitor import run_checks
from mmoom.utils.text import listed

_TOO_HIGH_TO_KEEP = 2
_MOST_INTERVALS_WAITED = 10
# A divergence within so many iterations of the last one has the same cause.
_SOON = 2000
_MOST_HALVINGS = 8
_WATCHING = 'watch for changes to the weights between steps'
# One batch may have an odd input that the early weights ignored.
_BATCHES_BEFORE_A_REWIND = 2


class Divergence(NamedTuple):
    """`before_spike`: one batch's update is the cause, and this state is from just before it."""

    cause: str
    since: int
    before_spike: KeptState | None = None


class Logs:
    """A framework's logged values, which must stay true. This one is for a loop that has none.

    lr_scale: multiplies the schedule's learning rate in the present step's update.
    """

    lr_scale = 1.0

    def forget_since(self, iteration: int) -> None:
        """The steps from this iteration on were rewound."""


class Probation:
    """Follows a spike that trained. `state` is from just before it, if the host had room.

    A wrong target can ruin the model, though its own loss falls. Only the next batches show that.
    """

    def __init__(self, since: int, state: KeptState | None) -> None:
        self.since, self.state = since, state
        self.is_over = False
        self.loss = math.nan
        self._batches = 0

    def state_to_go_back_to(self, trials: Trials, older: KeptState | None) -> KeptState | None:
        """Call it before each batch until it `is_over`. All ranks call it together."""
        self.loss, blank = trials.loss(), trials.blank_loss(self.state or older)
        self.is_over = not exceeds(self.loss, blank, RUINED)
        if self.is_over:
            return None
        self._batches += 1
        self.is_over = self._batches == _BATCHES_BEFORE_A_REWIND
        for state in filter(None, (self.state, older if self.is_over else None)):
            earlier = trials.loss_with(state)
            if math.isfinite(earlier) and not exceeds(earlier, blank, HARM):
                return state
        return None


class Rewinds:
    """All ranks call each method together."""

    def __init__(self, context: RunContext, lr_scale: float, logs: Logs) -> None:
        self.halvings = 0
        self.last_rewind: int | None = None
        self.edits = Edits(context)
        self._context, self._journal, self._peers = context, context.journal, context.peers
        self._given_scale, self._logs = lr_scale, logs
        self.kept = KeptStates(context)
        self._rise: SlowRise | None = None
        self._probation: Probation | None = None
        self._accepted_level = -math.inf

    @property
    def lr_scale(self) -> float:
        return self._given_scale * 0.5**self.halvings

    def rate_details(self) -> dict[str, Any]:
        return dict(lr_scale=self.lr_scale, halvings=self.halvings)

    @contextmanager
    def scaled_rate(self) -> Iterator[None]:
        """Schedulers and checkpoints never see it, so it works with any schedule and a resume."""
        rates = [(group, group['lr']) for group in self._context.optimizer.param_groups]
        for group, rate in rates:
            group['lr'] = rate and rate * self.lr_scale
        try:
            yield
        finally:
            for group, rate in rates:
                group['lr'] = rate

    def before_step(
        self, history: History, trials: Trials | None, is_calm: bool
    ) -> Divergence | None:
        """Now and then, look for a slow rise of the loss, and keep a state if all is well."""
        if trials and self._probation and not self._context.window_has_gradients:
            if divergence := self._ruin_after_spike(self._probation, trials):
                return divergence
            is_calm &= self._probation is None
        at, waited = self._journal.iteration, self.kept.intervals_waited()
        is_due = waited and is_calm and not self._context.window_has_gradients
        if not is_due and at % FEWEST:
            return None
        level, usual = history.level, self._usual_level()
        has_risen, is_high = self._peers.highest(
            level < math.inf and exceeds(level, usual, DIVERGED),
            exceeds(level, usual, _TOO_HIGH_TO_KEEP),
        )
        if not has_risen or trials is None:
            self._rise = None
        elif not at % FEWEST and (since := self._lasting_rise(level, trials)) is not None:
            return Divergence(f'the loss rose from {usual:.3g} to {level:.3g}', since)
        if is_due and not self._rise and (not is_high or waited >= _MOST_INTERVALS_WAITED):
            self.kept.keep(history)
        return None

    def before_training_on_a_spike(self, history: History) -> None:
        if self._probation is None:
            self._probation = Probation(self._journal.iteration, self.kept.spare(history))

    def after_commit(self, history: History, has_updated: bool) -> None:
        for state in self.kept.states:  # the first was taken before any loss was known
            if state.level == math.inf:
                state.level = history.level
        if has_updated:
            with self._journal.optional(_WATCHING):
                self._adopt_edits(has_updated=True)
                with_second_try(self.edits.note_own_change)

    def look_for_edits(self) -> None:
        """Call it before a kept state is used, and before any trial."""
        with self._journal.optional(_WATCHING):
            with_second_try(lambda: run_checks(list(filter(None, [self.edits.check()]))))
            self._adopt_edits(has_updated=False)

    def non_finite_weights(self) -> str | None:
        """A cause, unless the user's own code has made them so."""
        context = self._context
        names = with_second_try(lambda: non_finite_weights(context.model, context.device))
        parameters = dict(context.model.named_parameters()) if names else {}
        is_edited = any(parameters.get(name) in self.edits.to_keep(False) for name in names)
        everyones = self._peers.gather((names, is_edited))
        names = next((its for its, _ in everyones if its), [])
        if not names or any(is_edited for _, is_edited in everyones):
            return None
        return f'the weights {listed(names, most=3)} became non-finite'

    def rewind(self, divergence: Divergence) -> History:
        """Returns the history as it was then."""
        context, at, (cause, since, spare) = self._context, self._journal.iteration, divergence
        state = spare or self.kept.before(since)
        is_again = not spare and self.last_rewind is not None and at - self.last_rewind < _SOON
        is_hopeless = state is None or (is_again and self.halvings == _MOST_HALVINGS)
        context.give_up_step(is_last=is_hopeless)
        if state is not None:
            self.kept.go_back_to(state)
            self._accepted_level, self._rise, self._probation = -math.inf, None, None
            context.drop_gradients()
            with self._journal.optional(_WATCHING):
                self.edits.note_own_change()
        if state is None or is_hopeless:
            why = 'The host had no room for a state to rewind to.'
            if state is not None:
                why = (
                    f'It did so again after each rewind, even at {self.lr_scale:.2g} of the '
                    'learning rate. Look for a fault in the loss, in the scale of the inputs or '
                    "targets, or in the optimizer's eps."
                )
            message = f'Training stopped at iteration {at}, since it diverged: {cause}. {why}'
            raise context.stop('divergence', message, are_weights_good=state is not None)

        with self._journal.optional('correct the logged values'):
            self._logs.forget_since(state.iteration)
        self.halvings += is_again
        self.last_rewind = self.last_rewind if spare else at
        message = (
            f'training diverged at iteration {at}: {cause}. The weights and the optimizer were '
            f'rewound to before iteration {state.iteration}, and go on with new batches.'
        )
        if is_again:
            message += (
                f' It has happened before, so the learning rate is now {self.lr_scale:.3g} of '
                'the configured one.'
            )
        details: dict[str, Any] = dict(self.rate_details(), since=since, to=state.iteration)
        self._journal.record('divergence', 'rewind', message, exact=False, **details)
        return History.from_state(state.history)

    def _adopt_edits(self, has_updated: bool) -> None:
        if keys := self.edits.to_keep(has_updated):
            spare = self._probation.state if self._probation else None
            for state in filter(None, [*self.kept.states, spare]):
                state.adopt(keys)

    def _ruin_after_spike(self, probation: Probation, trials: Trials) -> Divergence | None:
        self.look_for_edits()
        state = probation.state_to_go_back_to(trials, self.kept.before(probation.since))
        self._probation = None if probation.is_over else probation
        if state is None:
            return None
        cause = f'after the spike of iteration {probation.since}, the loss was {probation.loss:.3g}'
        return Divergence(cause, probation.since, state if state is probation.state else None)

    def _lasting_rise(self, level: float, trials: Trials) -> int | None:
        """The iteration before it, if the weights are shown to be at fault."""
        rise = self._rise or SlowRise(self._journal.iteration - FEWEST)
        if (state := self.kept.before(rise.since)) is None:
            return None
        self.look_for_edits()
        present, earlier = trials.loss(), trials.loss_with(state)
        if math.isnan(present):  # this batch has a fault of its own
            return None
        mean_level = sum(self._peers.gather(level)) / self._peers.size
        losses = Losses(mean_level, present, earlier, trials.blank_loss(state))
        if not losses.are_ruined:  # the data, the loss or the schedule has changed
            self._accepted_level, self._rise = level, None
            return None
        self._rise = rise
        return rise.since if rise.is_lasting(losses) else None

    def _usual_level(self) -> float:
        levels = [state.level for state in self.kept.states]
        return max(min(levels, default=math.inf), self._accepted_level)
