"""Reach a loop while it is built. A hook gets no runner before that, so this patches the class."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mmengine.runner import BaseLoop

from mmoom.integrations.mmengine.flexible_runner import is_a_runner


def around_new_loops(around: Callable[..., None]) -> None:
    """From now on, a Runner's loop is built by `around(build, loop, runner, dataloader)`."""
    build = BaseLoop.__init__

    @functools.wraps(build)
    def build_through(loop: BaseLoop, runner: Any, dataloader: Any) -> None:
        if is_a_runner(runner):
            around(build, loop, runner, dataloader)
        else:
            build(loop, runner, dataloader)

    BaseLoop.__init__ = build_through
