"""What is normal for a run, and whether a step is far from it. That only makes it a suspect.

Medians are used since losses are skewed, and so that one spike doesn't hide the next.
"""

from __future__ import annotations

import math
from collections import deque
from statistics import median
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from mmoom.batch.samples import Sample

WINDOW = 50
FEWEST = 10
# Healthy detectors stay under 20 times the median.
SPIKE = 100
# With an input that is far larger than usual as well, this is enough.
_SUSPICIOUS = 5
# A model that has converged has tiny medians. What it has trained on before can't be a spike.
_BEYOND_THE_HIGHEST = 4
_MOST_KINDS = 16
# A 12-bit image has 16 times the values of an 8-bit one, and a 16-bit image 257 times.
_BEYOND_8_BITS, _BEYOND_FLOATS = 15, 100
_SMALLEST_IMAGE = 8


class Reading(NamedTuple):
    """One step. `terms` are the parts of its loss."""

    loss: float
    gradient: float
    terms: dict[str, float]

    @property
    def kind(self) -> str:
        """An empty image or a new phase switches terms off or on, and changes the others too."""
        return ' '.join(name for name, value in self.terms.items() if value)


class Spike(NamedTuple):
    """`measure` is 'loss', 'gradient' or 'variance'. `name` is the loss term, or the layer."""

    measure: str
    value: float
    usual: float
    name: str = ''

    @property
    def ratio(self) -> float:
        return self.value / self.usual


class History:
    """`largest_input` is that of the first batch and the spikes that trained, or 0 if unknown."""

    def __init__(self) -> None:
        self.largest_input = 0.0
        self._is_scaled = False
        self._recent: deque[Reading] = deque(maxlen=WINDOW)
        self._by_kind: dict[str, deque[Reading]] = {}
        self._highest = dict(loss=0.0, gradient=0.0)

    @property
    def is_settled(self) -> bool:
        return len(self._recent) >= FEWEST

    @property
    def level(self) -> float:
        """The loss of the last few steps."""
        losses = [reading.loss for reading in self._recent][-FEWEST:]
        return median(losses or [math.inf])

    def note_scaling(self, is_scaled: bool) -> None:
        """With a loss scale the norm is another one, so a resume that adds AMP starts it anew."""
        if is_scaled != self._is_scaled:
            self._is_scaled, self._highest['gradient'] = is_scaled, 0.0
            for readings in (self._recent, *self._by_kind.values()):
                for index, reading in enumerate(list(readings)):
                    readings[index] = reading._replace(gradient=0.0)

    def add(self, reading: Reading) -> None:
        """For a step that trained. A spike counts only while it is recent."""
        self._recent.append(reading)
        kind = reading.kind
        if kind in self._by_kind or len(self._by_kind) < _MOST_KINDS:
            self._by_kind.setdefault(kind, deque(maxlen=WINDOW)).append(reading)
        for measure, highest in self._highest.items():
            value = getattr(reading, measure)
            if value > highest and value <= SPIKE * self._usual(reading, measure):
                self._highest[measure] = value

    def spikes_in(self, reading: Reading, is_bright: Callable[[], bool] = bool) -> list[Spike]:
        """`is_bright` looks at the inputs, which is slow. A non-finite value is no spike."""
        found = []
        for measure, highest in self._highest.items():
            value = getattr(reading, measure)
            if not highest < value < math.inf or not (usual := self._usual(reading, measure)):
                continue
            highest = max(highest, *(getattr(other, measure) for other in self._recent))
            is_far = value > max(SPIKE * usual, _BEYOND_THE_HIGHEST * highest)
            if is_far or (value > _SUSPICIOUS * usual and is_bright()):
                name = self._term_behind(reading) if measure == 'loss' else ''
                found.append(Spike(measure, value, usual, name))
        return found

    def mark_bright(self, samples: Sequence[Sample]) -> bool:
        """Leave a flaw only on images beyond the range that has trained. Are there any?

        Only images have a range to keep to. Other inputs may be heavy-tailed.
        """
        usual = self.largest_input
        if usual > 1 and usual == int(usual):  # also if the first batch was too dark for 255
            limit = _BEYOND_8_BITS * max(usual, 255)
        else:  # if all of a batch's samples are larger, the data has changed
            least = min(one.largest for one in samples) if len(samples) > 1 else 0
            limit = _BEYOND_FLOATS * max(usual, least, 1)
        for sample in samples:
            is_an_image = len(sample.size) == 2 and min(sample.size) >= _SMALLEST_IMAGE
            is_bright = is_an_image and usual > 0 and sample.largest > limit
            flaw = f'values up to {sample.largest:,.6g}, where others reach {usual:,.6g}'
            sample.flaws = [flaw] * is_bright
        return any(sample.flaws for sample in samples)

    def state_dict(self, steps: int = WINDOW) -> dict[str, Any]:
        by_kind = {kind: list(map(list, ones))[-steps:] for kind, ones in self._by_kind.items()}
        return dict(
            recent=list(map(list, self._recent))[-steps:],
            by_kind=by_kind,
            highest=dict(self._highest),
            largest_input=self.largest_input,
            is_scaled=self._is_scaled,
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> History:
        def readings(rows: list[Any]) -> deque[Reading]:
            return deque((Reading(*row) for row in rows), maxlen=WINDOW)

        history = cls()
        history.largest_input, history._is_scaled = state['largest_input'], state['is_scaled']
        history._recent, history._highest = readings(state['recent']), dict(state['highest'])
        history._by_kind = {kind: readings(rows) for kind, rows in state['by_kind'].items()}
        return history

    def _usual(self, reading: Reading, measure: str) -> float:
        like_it = self._by_kind.get(reading.kind, ())
        others = like_it if len(like_it) >= FEWEST else self._recent
        return _usual(getattr(other, measure) for other in others)

    def _term_behind(self, reading: Reading) -> str:
        def rise(name: str) -> float:
            return reading.terms[name] - _usual(one.terms.get(name, 0) for one in self._recent)

        return max(reading.terms, key=rise, default='')


def _usual(values: Iterable[float]) -> float:
    return median([abs(value) for value in values if value] or [0])


def exceeds(value: float, base: float, factor: float) -> bool:
    """Is it over `factor` times the base? A loss may also be negative."""
    return value - base > (factor - 1) * abs(base)
