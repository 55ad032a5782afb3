"""DivergenceHook."""

from __future__ import annotations

from mmoom.divergence.policy import DivergenceOptions
from mmoom.hooks.non_finite import NonFiniteHook
from mmoom.registry import register


@register
class DivergenceHook(NonFiniteHook):
    """Skip a batch that is a spike, and rewind a run that diverges.

    If the run diverges again, the learning rate is halved. Non-finite batches are skipped too, as
    NaNSkipHook does.

    Args:
        lr_scale: Multiplies the learning rate. Unlike a change to the config's rate, it also
            works after `--resume`.
    """

    def __init__(self, *, lr_scale: float = DivergenceOptions.lr_scale) -> None:
        super().__init__(DivergenceOptions(lr_scale))
