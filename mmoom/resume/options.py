"""ResumeHook's arguments."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ResumeOptions:
    interval: float | None = None
    deadline: float = 25.0  # torchrun and Slurm send SIGKILL after 30 seconds
    max_restarts: int = 20

    def __post_init__(self) -> None:
        if self.interval is not None and not _is_positive(self.interval):
            raise ValueError(f'interval must be seconds above 0, or None, not {self.interval!r}.')
        if not _is_positive(self.deadline) or self.deadline > 86400:
            raise ValueError(
                f'deadline must be seconds above 0, up to a day, not {self.deadline!r}.'
            )
        if type(self.max_restarts) is not int or self.max_restarts < 0:
            raise ValueError(
                f'max_restarts must be a whole number from 0 up, not {self.max_restarts!r}.'
            )


def _is_positive(value: float) -> bool:
    return type(value) in (int, float) and value > 0
