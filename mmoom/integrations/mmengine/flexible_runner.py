"""FlexibleRunner loads its checkpoint before it calls any hook. Get there first, as with Runner.

A hook gets no runner before that, so this patches the class.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable

import mmengine.runner
from mmengine.hooks import EMAHook
from mmengine.runner import Runner

from mmoom.utils.patching import Interception

_FLEXIBLE = getattr(mmengine.runner, 'FlexibleRunner', None)  # since mmengine 0.8

# It is given the runner and whether that is about to train.
BeforeLoading = Callable[[Any, bool], None]


def is_flexible(runner: object) -> bool:
    return _FLEXIBLE is not None and isinstance(runner, _FLEXIBLE)


def is_a_runner(runner: object) -> bool:
    return isinstance(runner, Runner) or is_flexible(runner)


@functools.lru_cache(maxsize=None)
def call_before_loading(is_wanted: Callable[[Any], bool], call: BeforeLoading) -> None:
    """From now on, in each run of a FlexibleRunner. `is_wanted` is asked as the run starts."""

    def through(run: Callable[..., Any]) -> Callable[..., Any]:
        def load(runner: Any, cleanup: ExitStack, _: Any) -> None:
            _build_averages(runner, cleanup)
            call(runner, run.__name__ == 'train')
            runner.load_or_resume()  # with the wrappers that `call` has put around it

        @functools.wraps(run)
        def run_through(runner: Any, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as cleanup:
                if is_wanted(runner):
                    _once(
                        runner, 'load_or_resume', functools.partial(load, runner, cleanup), cleanup
                    )
                return run(runner, *args, **kwargs)

        return run_through

    for name in ('train', 'val', 'test') if _FLEXIBLE is not None else ():
        setattr(_FLEXIBLE, name, through(getattr(_FLEXIBLE, name)))


def _build_averages(runner: Any, cleanup: ExitStack) -> None:
    """EMAHook needs its model to load a checkpoint, and building it again would lose that."""
    for hook in runner.hooks:
        if isinstance(hook, EMAHook):
            hook.before_run(runner)
            _once(hook, 'before_run', lambda *_, **__: None, cleanup)


def _once(owner: Any, name: str, around: Callable[..., Any], cleanup: ExitStack) -> None:
    interception = Interception()
    interception.arm(owner, name, around)
    cleanup.callback(interception.disarm)
