"""NaNSkipHook."""

from __future__ import annotations

from typing import Sequence

from mmengine.runner import Runner

from mmoom.data.exclude_list import ExcludeOptions
from mmoom.hooks.base import options_of
from mmoom.hooks.non_finite import NonFiniteHook
from mmoom.integrations.mmengine.exclusion import exclude_in_new_loops
from mmoom.nonfinite.policy import SkipOptions
from mmoom.registry import register
from mmoom.replay.policy import ReplayOptions


@register
class NaNSkipHook(NonFiniteHook):
    """Roll back and skip a batch whose loss, gradients or buffers are non-finite, and say why.

    Args:
        max_consecutive: Stop the run when this many batches in a row are skipped.
        max_share: Stop the run when more than this share of the recent samples is lost. By default,
            that is 0.05 for bad samples, and 0.5 for batches that are skipped whole.
        replay_limit: The disk space for steps that are saved for `mmoom replay`. 0 saves none.
        exclude: A text file that lists files to train without, one a line, or several such lists.
    """

    def __init__(
        self,
        *,
        max_consecutive: int = SkipOptions.max_consecutive,
        max_share: float | None = SkipOptions.max_share,
        replay_limit: str | int = ReplayOptions.replay_limit,
        exclude: str | Sequence[str] | None = None,
    ) -> None:
        lists = ExcludeOptions(exclude)
        super().__init__(
            SkipOptions(max_consecutive, max_share), ReplayOptions(replay_limit), lists
        )
        if lists.exclude:
            exclude_in_new_loops(_lists_of)


def _lists_of(runner: Runner) -> Sequence[str]:
    return options_of(runner).get(ExcludeOptions, ExcludeOptions()).exclude
