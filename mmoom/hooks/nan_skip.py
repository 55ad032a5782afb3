"""NaNSkipHook."""

from __future__ import annotations

from mmoom.hooks.non_finite import NonFiniteHook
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
    """

    def __init__(
        self,
        *,
        max_consecutive: int = SkipOptions.max_consecutive,
        max_share: float | None = SkipOptions.max_share,
        replay_limit: str | int = ReplayOptions.replay_limit,
    ) -> None:
        super().__init__(SkipOptions(max_consecutive, max_share), ReplayOptions(replay_limit))
