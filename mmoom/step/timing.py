"""What faults and their rescues cost in time. Each attempt ends with a sync, so a clock will do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class _Total:
    seconds: float = 0.0
    count: int = 0


class Timing:
    def __init__(self) -> None:
        self._total = self._lost = 0.0
        self._committed = {True: _Total(), False: _Total()}  # by whether it was the stock step

    def add(self, seconds: float, committed: float, is_stock: bool, was_retried: bool) -> None:
        """`committed` is the part of a step's `seconds` that trained, so 0 after a skip."""
        is_first = not self._total  # it also loads kernels
        self._total += seconds
        self._lost += (seconds - committed) * was_retried
        if committed and not is_first:
            self._committed[is_stock].seconds += committed
            self._committed[is_stock].count += 1

    def as_data(self) -> dict[str, float] | None:
        """None if nothing was lost."""
        stock, planned = self._committed[True], self._committed[False]
        if not self._lost:
            return None
        seconds = dict(total=self._total, lost=self._lost)
        if stock.count and planned.count:
            seconds['slowdown'] = planned.seconds / planned.count / (stock.seconds / stock.count)
        return {name: round(value, 3) for name, value in seconds.items()}
