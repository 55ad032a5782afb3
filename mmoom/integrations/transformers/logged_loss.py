"""Keep skipped batches out of the loss that the Trainer logs."""

from __future__ import annotations

import torch
from torch import Tensor


class LoggedLoss:
    """The Trainer sums what its steps return, and divides by the updates since its last log.

    After a skip, they return what makes that the mean of the batches that trained. While there are
    none, it is the last mean, or at first 0, which the stock Trainer also logs for a NaN.
    """

    def __init__(self, last: float, device: torch.device) -> None:
        """`last` is the last loss that was logged before a resume."""
        self._last_mean = torch.tensor(last, device=device)
        self._logged_sum = self._logged_updates = self._logged_skipped = 0.0
        self._begin()

    def _begin(self) -> None:
        self._sum = self._made_up = torch.zeros_like(self._last_mean)
        self._updates, self._skipped, self._has_trained = 0, 0.0, False

    def trained(self, loss: Tensor, closes_window: bool) -> Tensor:
        self._sum, self._has_trained = self._sum + loss.nan_to_num(), True
        self._updates += closes_window
        return loss + self._make_up() if closes_window and self._skipped else loss

    def skipped(self, share: float, closes_window: bool) -> Tensor:
        """`share` is the weight that the batch had in its window."""
        self._skipped += share
        self._updates += closes_window
        return self._make_up() if closes_window else torch.zeros_like(self._last_mean)

    def note_logged(self, loss: float) -> float | None:
        """After a skip, return the sum over all logged updates that gives the run's true mean."""
        self._logged_sum += loss * (self._updates - self._skipped)
        self._logged_updates += self._updates
        self._logged_skipped += self._skipped
        self._last_mean = self._mean()
        self._begin()
        weight = self._logged_updates - self._logged_skipped
        is_needed = self._logged_skipped and weight > 0
        return self._logged_sum / weight * self._logged_updates if is_needed else None

    def _mean(self) -> Tensor:
        weight = self._updates - self._skipped
        return self._sum / weight if self._has_trained and weight > 0 else self._last_mean

    def _make_up(self) -> Tensor:
        before, self._made_up = self._made_up, self._mean() * self._skipped
        return self._made_up - before
