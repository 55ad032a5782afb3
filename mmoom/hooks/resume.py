"""ResumeHook."""

from __future__ import annotations

from mmengine.runner import Runner

from mmoom.hooks.base import BaseHook, has_loaded, options_of
from mmoom.integrations.mmengine.resume.early_loader import watch_new_loops
from mmoom.integrations.mmengine.resume.start import may_resume
from mmoom.registry import register
from mmoom.resume.options import ResumeOptions


@register
class ResumeHook(BaseHook):
    """Let a run be killed at any iteration, and still end with the same weights.

    It saves on a signal and by the clock, resumes exactly, replaces dead workers, and logs a hang.
    With MemoryLeakHook, it restarts the process before a leak ends it.

    Args:
        interval: Seconds between saves. By default, saving takes at most 1% of the run's time.
        deadline: Seconds after a signal, at which a process that is stuck ends without saving.
        max_restarts: How often the run may restart itself to outlive a leak.
    """

    def __init__(
        self,
        *,
        interval: float | None = ResumeOptions.interval,
        deadline: float = ResumeOptions.deadline,
        max_restarts: int = ResumeOptions.max_restarts,
    ) -> None:
        super().__init__(ResumeOptions(interval, deadline, max_restarts))
        watch_new_loops(_prefetches)


def _prefetches(runner: Runner) -> bool | None:
    """Not if a checkpoint is about to be loaded: some samplers can't be set back."""
    if ResumeOptions not in options_of(runner):
        return None
    return not (has_loaded(runner) or may_resume(runner))
