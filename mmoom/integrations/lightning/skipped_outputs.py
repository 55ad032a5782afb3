"""What `on_train_batch_end` is given for a batch that was skipped."""

from __future__ import annotations

import functools
from contextlib import ExitStack, suppress
from typing import Any, Callable, Iterable

from mmoom.rollback.objects import CONTAINERS, is_a, reachable
from mmoom.rollback.snapshot import Snapshot
from mmoom.utils.patching import Interception

_MOST_OBJECTS = 2**18  # a hook may keep something of each batch of an epoch


class _NoSuchOutput(KeyError):
    pass


class SkippedOutputs(dict):
    """Empty, as after a `training_step` that returns None."""

    def __missing__(self, key: str) -> Any:
        raise _NoSuchOutput(f'{key}: mmoom skipped this batch, so it has no outputs')


def leave_hooks_that_need_outputs(owners: Iterable[Any], until: ExitStack) -> None:
    """Any stand-in would be counted. So a hook that asks for an output or keeps them is undone."""
    for owner in owners:
        interception = Interception()
        interception.arm(owner, 'on_train_batch_end', functools.partial(_call, owner))
        until.callback(interception.disarm)


def _call(owner: Any, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    before = Snapshot([one for one in _held_by(owner) if is_a(one, CONTAINERS)], with_large=False)
    with suppress(_NoSuchOutput):
        hook(*args, **kwargs)
        if not any(type(one) is SkippedOutputs for one in _held_by(owner)):
            return
    before.restore()


def _held_by(owner: Any) -> list[Any]:
    return reachable([vars(owner)], most=_MOST_OBJECTS)
