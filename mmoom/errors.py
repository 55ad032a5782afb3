"""The error that mmoom raises when it ends a run."""

from __future__ import annotations


class TrainingStopped(RuntimeError):
    """A fault that won't go away, or a set-up that can't be protected.

    `kind` is that of its event, such as 'oom' or 'non_finite'.
    """

    def __init__(self, message: str = '', kind: str = 'error') -> None:
        super().__init__(message)
        self.kind = kind
        self.recorded_by: set[int] = set()  # the ids of journals, since it may pass through several
