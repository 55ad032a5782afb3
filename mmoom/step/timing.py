"""What faults and their rescues cost in time. Each attempt ends with a sync, so a clock will do."""

from __future__ import annotations

from collections import Counter


class Timing:
    def __init__(self) -> None:
        self._total = self._lost = 0.0
        self._seconds = {True: 0.0, False: 0.0}  # that trained, by whether it was the stock step
        self._steps: Counter[bool] = Counter()

    def add(self, seconds: float, committed: float, is_stock: bool, was_retried: bool) -> None:
        """`committed` is the part of a step's `seconds` that trained, so 0 after a skip."""
        is_first = not self._total  # it also loads kernels
        self._total += seconds
        self._lost += (seconds - committed) * was_retried
        if committed and not is_first:
            self._seconds[is_stock] += committed
            self._steps[is_stock] += 1

    def as_data(self) -> dict[str, float] | None:
        """None if nothing was lost."""
        if not self._lost:
            return None
        seconds = dict(total=self._total, lost=self._lost)
        if len(self._steps) == 2:
            stock, planned = (self._seconds[one] / self._steps[one] for one in (True, False))
            seconds['slowdown'] = planned / stock
        return {name: round(value, 3) for name, value in seconds.items()}
