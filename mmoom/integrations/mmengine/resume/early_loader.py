"""An iteration-based loop starts its workers before it calls any hook. Get there first."""

from __future__ import annotations

import functools
from typing import Any, Callable
from weakref import WeakKeyDictionary

from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner

from mmoom.resume.loader import ResumableLoader
from mmoom.resume.private import is_plain_loader

_OF_LOOP: WeakKeyDictionary[BaseLoop, ResumableLoader] = WeakKeyDictionary()


@functools.lru_cache(maxsize=None)
def watch_new_loops(ask: Callable[[Runner], bool | None]) -> None:
    """`ask` says whether a runner's loader is to prefetch, or gives None to leave it alone.

    A hook gets no runner before the loop is built, so this patches the class.
    """
    build = BaseLoop.__init__

    @functools.wraps(build)
    def build_and_wrap(loop: Any, *args: Any, **kwargs: Any) -> None:
        build(loop, *args, **kwargs)
        if isinstance(loop, IterBasedTrainLoop) and isinstance(loop.runner, Runner):
            prefetches = ask(loop.runner)
            if prefetches is not None and is_plain_loader(loop.dataloader):
                _OF_LOOP[loop] = ResumableLoader(loop.dataloader, prefetches)

    BaseLoop.__init__ = build_and_wrap


def resumable_loader_of(loop: BaseLoop | None) -> ResumableLoader | None:
    if loop is None or not is_plain_loader(getattr(loop, 'dataloader', None)):
        return None
    return _OF_LOOP.pop(loop, None) or ResumableLoader(loop.dataloader)
