"""GuardHook."""

from __future__ import annotations

from typing import Any, Sequence

from mmengine.runner import Runner

from mmoom.divergence.policy import DivergenceOptions
from mmoom.hooks.auto_batch import AutoBatchHook
from mmoom.hooks.base import BaseHook
from mmoom.hooks.divergence import DivergenceHook
from mmoom.hooks.memory_leak import MemoryLeakHook
from mmoom.hooks.nan_skip import NaNSkipHook
from mmoom.hooks.resume import ResumeHook
from mmoom.integrations.mmengine.unsupported import refuse_other_runners
from mmoom.nonfinite.policy import SkipOptions
from mmoom.registry import register
from mmoom.replay.policy import ReplayOptions
from mmoom.resume.options import ResumeOptions


@register
class GuardHook(BaseHook):
    """NaNSkipHook, DivergenceHook, AutoBatchHook, MemoryLeakHook and ResumeHook in one line.

    It takes their arguments. If one of them is listed too, the arguments given there win.
    """

    # It adds its parts while the Runner goes through its hooks, so they must come after it.
    priority = 'HIGHEST'
    gives_way = True

    def __init__(
        self,
        *,
        max_consecutive: int = SkipOptions.max_consecutive,
        max_share: float | None = SkipOptions.max_share,
        replay_limit: str | int = ReplayOptions.replay_limit,
        exclude: str | Sequence[str] | None = None,
        lr_scale: float = DivergenceOptions.lr_scale,
        memory_limit: str | int | None = None,
        exact_only: bool = False,
        stop_on_leak: bool = False,
        interval: float | None = ResumeOptions.interval,
        deadline: float = ResumeOptions.deadline,
        max_restarts: int = ResumeOptions.max_restarts,
    ) -> None:
        self._parts = [
            NaNSkipHook(
                max_consecutive=max_consecutive,
                max_share=max_share,
                replay_limit=replay_limit,
                exclude=exclude,
            ),
            DivergenceHook(lr_scale=lr_scale),
            AutoBatchHook(memory_limit=memory_limit, exact_only=exact_only),
            MemoryLeakHook(stop_on_leak=stop_on_leak),
            ResumeHook(interval=interval, deadline=deadline, max_restarts=max_restarts),
        ]
        super().__init__(*(options for part in self._parts for options in part._options))
        for part in self._parts:
            part._options = ()  # this hook speaks for them

    def before_run(self, runner: Runner) -> None:
        refuse_other_runners(runner)
        self._add_parts(runner)
        super().before_run(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._add_parts(runner)  # a script may load a checkpoint before it starts the run
        super().after_load_checkpoint(runner, checkpoint)

    def _add_parts(self, runner: Runner) -> None:
        for part in self._parts:
            if not any(isinstance(hook, type(part)) for hook in runner.hooks):
                runner.register_hook(part)
