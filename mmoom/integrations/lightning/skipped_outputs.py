"""What `on_train_batch_end` is given for a batch that was skipped."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any, Callable, Iterable

from mmoom.utils.patching import Interception


class _NoSuchOutput(KeyError):
    pass


class SkippedOutputs(dict):
    """Empty, as after a `training_step` that returns None."""

    def __missing__(self, key: str) -> Any:
        raise _NoSuchOutput(f'{key}: mmoom skipped this batch, so it has no outputs')


def leave_hooks_that_need_outputs(owners: Iterable[Any], until: ExitStack) -> None:
    """Any stand-in would be counted. So a hook ends where it asks a skipped batch for an output."""

    def call(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with suppress(_NoSuchOutput):
            hook(*args, **kwargs)

    for owner in owners:
        interception = Interception()
        interception.arm(owner, 'on_train_batch_end', call)
        until.callback(interception.disarm)
