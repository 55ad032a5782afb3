"""FlexibleRunner loads its checkpoint before it calls any hook. Get there first, as with Runner.

A hook gets no runner before that, so this patches the class.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import mmengine.runner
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
        def load(runner: Any, _: Any) -> None:
            call(runner, run.__name__ == 'train')
            runner.load_or_resume()  # with the wrappers that `call` has put around it

        @functools.wraps(run)
        def run_through(runner: Any, *args: Any, **kwargs: Any) -> Any:
            loading = Interception()
            if is_wanted(runner):
                loading.arm(runner, 'load_or_resume', functools.partial(load, runner))
            try:
                return run(runner, *args, **kwargs)
            finally:
                loading.disarm()

        return run_through

    for name in ('train', 'val', 'test') if _FLEXIBLE is not None else ():
        setattr(_FLEXIBLE, name, through(getattr(_FLEXIBLE, name)))
