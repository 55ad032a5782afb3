"""An iteration-based loop starts its workers before it calls any hook. Get there first."""

from __future__ import annotations

import functools
from typing import Any, Callable
from weakref import WeakKeyDictionary

from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner

from mmoom.integrations.mmengine.new_loops import around_new_loops
from mmoom.resume.loader import ResumableLoader
from mmoom.resume.private import is_plain_loader

_OF_LOOP: WeakKeyDictionary[BaseLoop, ResumableLoader] = WeakKeyDictionary()


@functools.lru_cache(maxsize=None)
def watch_new_loops(ask: Callable[[Runner], bool | None]) -> None:
    """`ask` says whether a runner's loader is to prefetch, or gives None to leave it alone."""

    def build_and_wrap(build: Any, loop: BaseLoop, runner: Runner, dataloader: Any) -> None:
        build(loop, runner, dataloader)
        prefetches = ask(runner) if isinstance(loop, IterBasedTrainLoop) else None
        if prefetches is not None and is_plain_loader(loop.dataloader):
            _OF_LOOP[loop] = ResumableLoader(loop.dataloader, prefetches)

    around_new_loops(build_and_wrap)


def resumable_loader_of(loop: BaseLoop, loader: Any) -> ResumableLoader | None:
    if not is_plain_loader(loader):
        return None
    return _OF_LOOP.pop(loop, None) or ResumableLoader(loader)
