"""Say so when a batch is lost to memory only because its layout is unclear."""

from __future__ import annotations

from mmoom.errors import TrainingStopped
from mmoom.step.monitor import Monitor
from mmoom.step.policy import Attempter, Policy
from mmoom.step.recipe import Outcome, Recipe, Status
from mmoom.step.transaction import Transaction


class LayoutAdvice(Policy):
    """It goes outside the policy for memory, so it sees only the batches that found no plan."""

    def __init__(self) -> None:
        self._has_spoken = False

    def run(self, step: Transaction, recipe: Recipe, inner: Attempter) -> Outcome:
        try:
            outcome = inner(recipe)
        except TrainingStopped as error:
            if 'memory ran out' in str(error):
                self._advise(step)
            raise
        if outcome.status is Status.OUT_OF_MEMORY:
            self._advise(step)
        return outcome

    def monitor(self, step: Transaction, recipe: Recipe) -> Monitor:
        return Monitor()

    def _advise(self, step: Transaction) -> None:
        batch, journal = step.work.batch, step.context.journal
        with journal.optional("look at a batch's layout"):
            if not self._has_spoken and not batch.is_understood:
                self._has_spoken = True
                message = (
                    f"the batch of iteration {journal.iteration} can't be split, since its layout "
                    f"is unclear: mmoom can't tell which values belong to which sample. "
                    f'{batch.how_to_tell}'
                )
                journal.record('data', 'warn', message, cause='layout')
