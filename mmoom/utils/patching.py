"""Replace an attribute temporarily."""

from __future__ import annotations

import functools
import operator
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping

_ABSENT = object()


class patched:
    """Like `unittest.mock.patch.object`, but cheap enough to use several times a step."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        self._previous = vars(self._owner).get(self._name, _ABSENT)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *exception: Any) -> None:
        if self._previous is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._previous)


class _StandIn:
    """A copy or a pickle of its owner gets the method without it, and not the original's."""

    __slots__ = ('__dict__', '_call', '_name', '_owner', '_previous')

    def __init__(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        self._owner, self._name, self._call = owner, name, call
        self._previous = vars(owner).get(name, _ABSENT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> Any:
        if self._previous is _ABSENT:  # the copy has no attributes yet, so its class answers
            return getattr, (self._owner, self._name)
        return operator.getitem, ([self._previous], 0)


def patched_method(owner: Any, name: str, call: Callable[..., Any]) -> patched:
    """For a patch that lasts while a user's code runs, which may copy or pickle the owner."""
    return patched(owner, name, _StandIn(owner, name, call))


def wrapped_method(owner: Any, name: str, around: Callable[..., Any]) -> patched:
    """Each `owner.name(...)` becomes `around(the present method, ...)`."""
    return patched_method(owner, name, functools.partial(around, getattr(owner, name)))


@contextmanager
def entered(contexts: Iterable[ContextManager[Any]]) -> Iterator[None]:
    """All of them, the first outermost."""
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


@contextmanager
def wrapped_forwards(modules: Mapping[str, Any], around: Callable[..., Any]) -> Iterator[None]:
    """Send each module's `forward` through `around(name, module, forward, args, kwargs)`.

    Forward hooks can't do this: on torch 1.13 they don't see keyword arguments.
    A `forward` that the model replaces or deletes meanwhile, as to switch kernels, stays so.
    """
    is_on = True

    def wrap(name: str, module: Any) -> Callable[..., Any]:
        forward = module.forward

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (
                around(name, module, forward, args, kwargs) if is_on else forward(*args, **kwargs)
            )

        return call

    def undo(module: Any, wrapper: Any, patch: patched) -> None:
        if vars(module).get('forward') is wrapper:
            patch.__exit__()

    with ExitStack() as stack:
        for name, module in modules.items():
            patch = patched(module, 'forward', wrap(name, module))
            patch.__enter__()
            stack.callback(undo, module, vars(module).get('forward'), patch)
        try:
            yield
        finally:
            is_on = False


class Interception:
    """Wraps a method for one call. The wrapper removes itself when that call starts.

    So between steps, and after any error, the model can be copied, pickled or compiled as usual.
    """

    def __init__(self) -> None:
        self._patch = ExitStack()

    def arm(self, model: Any, name: str, around: Callable[..., Any]) -> None:
        """The next `model.name(...)` becomes `around(the real method, ...)`."""
        self.disarm()
        method = getattr(model, name)

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            self.disarm()
            return around(method, *args, **kwargs)

        stand_in = _StandIn(model, name, intercepted)
        self._patch.enter_context(patched(model, name, stand_in))
        # If it is never called, one that is armed over it must go first, or it would come back.
        vars(stand_in)['armed_by'] = self
        if below := getattr(method, '__dict__', {}).get('armed_by'):
            below._patch.callback(self.disarm)

    def disarm(self) -> None:
        self._patch.close()
