"""Judge a log's finite losses: did they blow up, or drop to zero?"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from mmoom.diagnose.findings import Finding
from mmoom.diagnose.remedies import CHECK_CLASS_NAMES, FIND_BAD_SAMPLES, LEAVE_FP16, STOP_DIVERGING
from mmoom.diagnose.text import Site, quote

_MOST_CURVES = 200
# A loss is high at this many times its lowest level, and certain to have diverged at the second.
_HIGH, _CERTAIN = 20, 1000
# Many terms start near 0 and then rise to about 1, so a lower level counts as this.
_LEAST_LEVEL = 0.5
# A paste may begin after the loss blew up, so a higher level counts as this.
_GREATEST_LEVEL = 1e9
_NEARLY_ZERO = 0.05
_SMOOTHING = 0.2
_VALUES_FOR_A_TREND = 3
_BOX_TERM = re.compile('box|iou|dfl')
_ITERATION = re.compile(r'(?:Epoch|Iter)(?:\(train\))?\s*(?:\[[\d\s/]{1,24}\]){1,2}')


def first_at(site: Site) -> str:
    """The iteration on the log line, as the end of a sentence."""
    iterations = _ITERATION.findall(site.before[-300:])
    return f', first at {quote(" ".join(iterations[-1].split()))}' if iterations else ''


@dataclass
class _Rise:
    level: float
    when: str
    peak: float = 0
    usual_values_since: int = 0


@dataclass
class _Curve:
    """`level` is a running mean of the values that are neither high nor 0."""

    count: int = 0
    zeros_in_a_row: int = 0
    first: float = 0
    level: float = 0
    lowest: float = _GREATEST_LEVEL
    rise: _Rise | None = None
    ends_non_finite: bool = False

    def add(self, value: float, text: str, index: int) -> None:
        self.ends_non_finite = not math.isfinite(value)
        if self.ends_non_finite:
            return
        self.count += 1
        self.zeros_in_a_row = 0 if value else self.zeros_in_a_row + 1
        # A second run in the same log starts as high as the first did.
        if value > _HIGH * max(self.lowest, _LEAST_LEVEL) and value > 2 * self.first:
            if self.rise is None or self.rise.usual_values_since >= _VALUES_FOR_A_TREND:
                self.rise = _Rise(self.level, first_at(Site(text, index)))
            self.rise.peak, self.rise.usual_values_since = max(self.rise.peak, value), 0
            return
        if self.rise:
            self.rise.usual_values_since += 1
        if value:
            if not self.first:
                self.first = self.level = abs(value)
            self.level += _SMOOTHING * (abs(value) - self.level)
            self.lowest = min(self.lowest, self.level)

    @property
    def has_diverged(self) -> bool:
        most = _VALUES_FOR_A_TREND - 1 if self.ends_non_finite else 0
        return self.rise is not None and self.rise.usual_values_since <= most

    @property
    def is_stuck_at_zero(self) -> bool:
        """A loss that sinks to 0 slowly, and late in the log, has converged."""
        is_sudden = self.level > _NEARLY_ZERO and self.zeros_in_a_row >= _VALUES_FOR_A_TREND
        return is_sudden or self.zeros_in_a_row >= max(2, self.count / 2)


class LossCurves:
    """A few numbers for each loss term, however long the log is."""

    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}

    def add(self, name: str, value: float, text: str, index: int) -> None:
        if name not in self._curves and len(self._curves) < _MOST_CURVES:
            self._curves[name] = _Curve()
        if name in self._curves:
            self._curves[name].add(value, text, index)

    def finding(self, has_bad_norm: bool) -> Finding | None:
        """About how the log ends."""
        if found := self._highest_rise(has_diverged=True):
            name, rise = found
            start = f' from about {rise.level:.3g}' if rise.level else ''
            reason = f'The log shows {name} rising{start} to {rise.peak:.4g}{rise.when}.'
            is_certain = bool(rise.level) and rise.peak > _CERTAIN * max(rise.level, _LEAST_LEVEL)
            return Finding('divergence', reason, STOP_DIVERGING, is_certain)

        boxes = [curve for name, curve in self._curves.items() if _BOX_TERM.search(name)]
        watched = boxes or list(self._curves.values())
        if not watched or not all(curve.is_stuck_at_zero for curve in watched):
            return None
        if has_bad_norm:
            reason = 'The loss stays at exactly 0 while grad_norm is NaN or infinite.'
            return Finding('non-finite', reason, (LEAVE_FP16, *STOP_DIVERGING[:2]))
        reason = (
            'The loss stays at exactly 0, as it does when all labels are one class, or ignored.'
        )
        advice = (
            'Masks must hold class numbers from 0, since 255 is ignored. num_classes must count '
            'the background too.'
        )
        if boxes:
            reason = 'Every box loss stays at exactly 0, so no image seems to have a box.'
            advice = CHECK_CLASS_NAMES
        return Finding('not-memory', reason, (advice, FIND_BAD_SAMPLES))

    def note(self) -> str | None:
        if found := self._highest_rise(has_diverged=False):
            name, rise = found
            return f'The log shows a spike of {name} to {rise.peak:.4g}{rise.when}. It came back.'
        return None

    def _highest_rise(self, has_diverged: bool) -> tuple[str, _Rise] | None:
        rises = [
            (name, curve.rise)
            for name, curve in self._curves.items()
            if curve.rise and curve.has_diverged == has_diverged
        ]
        return max(rises, key=lambda pair: pair[1].peak, default=None)
