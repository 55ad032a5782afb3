"""Keep the values that LoggerHook reads true to what has trained the weights."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

import numpy as np
from mmengine.logging import HistoryBuffer
from mmengine.runner import Runner

from mmoom.divergence.rewinds import Logs

_MOST_ITERATIONS = 5000  # no rewind goes further back


class LoggedValues(Logs):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._logged: deque[tuple[int, tuple[str, ...]]] = deque(maxlen=_MOST_ITERATIONS)
        self._norms = self._values_of('grad_norm')

    def after_step(self, outputs: Any) -> None:
        """RuntimeInfoHook has logged the schedule's rates, and logs the `outputs` next."""
        names = tuple(outputs) if isinstance(outputs, dict) else ()
        if (norms := self._values_of('grad_norm')) is not self._norms:
            self._norms, names = norms, (*names, 'grad_norm')
        if self._logged and self._logged[-1][1] == names:
            names = self._logged[-1][1]
        self._logged.append((self._runner.iter + 1, names))
        for name, rates in (
            self._runner.optim_wrapper.get_lr().items() if self.lr_scale != 1 else ()
        ):
            if (history := self._history_of(name)) is not None:
                values, counts = history.data
                self._replace(name, np.append(values[:-1], rates[0] * self.lr_scale), counts)

    def forget_since(self, iteration: int) -> None:
        """These steps were rewound, so they must not stay in the averages."""
        counts: Counter[str] = Counter()
        while self._logged and self._logged[-1][0] >= iteration:
            counts.update(self._logged.pop()[1])
        for name, count in counts.items():
            if (history := self._history_of(name)) is not None:
                self._replace(name, *(column[:-count] for column in history.data))
        self._norms = self._values_of('grad_norm')

    def _replace(self, name: str, values: Any, counts: Any) -> None:
        scalars = self._runner.message_hub.log_scalars
        scalars[f'train/{name}'] = HistoryBuffer(values, counts)
        if not len(values):  # its mean would be NaN
            del scalars[f'train/{name}']

    def _values_of(self, name: str) -> Any:
        """Each update of a history makes a new array."""
        history = self._history_of(name)
        return None if history is None else history.data[0]

    def _history_of(self, name: str) -> HistoryBuffer | None:
        return self._runner.message_hub.log_scalars.get(f'train/{name}')
