"""Keep a step's own objects from making Python collect garbage sooner than in a stock step."""

from __future__ import annotations

import gc

# A guarded step holds about this many, and frees them all at its end.
_OWN_OBJECTS = 300


class ObjectAllowance:
    """Python collects when the count of new objects passes a threshold. This adds ours to it."""

    def __enter__(self) -> None:
        self._before = gc.get_threshold()[0]
        self._raised = self._before and self._before + _OWN_OBJECTS  # 0 turns collection off
        gc.set_threshold(self._raised)

    def __exit__(self, *exception: object) -> None:
        if gc.get_threshold()[0] == self._raised:  # or the user has set another
            gc.set_threshold(self._before)
