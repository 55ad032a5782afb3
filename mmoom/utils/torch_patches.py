"""Replace parts of torch, by their private names. A test fails if torch changes one."""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
import weakref
from contextlib import nullcontext
from itertools import chain
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from mmoom.utils.patching import entered, patched, patched_method

# Before it, steps have no hooks or hold more temporaries, and foreach is seldom used.
CAN_REGROUP = torch.__version__ >= '2.1'
_is_compiling = getattr(getattr(torch, 'compiler', None), 'is_compiling', None) or getattr(
    torch._utils, 'is_compiling', bool
)


@functools.lru_cache(maxsize=None)
def never_compile(owner: type, *methods: str) -> None:
    """Keep torch.compile from tracing our code where a compiled train_step calls back into it.

    This is not a decorator, because the compiler takes seconds to import, and the lazy decorator
    of torch 2.1 takes 0.3 ms per call.
    """
    if hasattr(torch, '_disable_dynamo'):
        disable = importlib.import_module('torch._dynamo').disable
        for name in methods:
            setattr(owner, name, disable(getattr(owner, name)))


def wrapped_bce(around: Callable[..., Tensor]) -> ContextManager[None]:
    """Send every form of binary cross-entropy through `around(kernel, input, target, ...)`."""
    kernel = torch._C._nn.binary_cross_entropy
    return patched(torch._C._nn, 'binary_cross_entropy', functools.partial(around, kernel))


def vetted_autocast(allow: Callable[[], bool]) -> ContextManager[None]:
    """Call `allow` on entering any enabled autocast region. If it returns False, disable it."""
    enter = torch.autocast.__enter__

    def checked_enter(self: Any) -> Any:
        with patched(self, '_enabled', self._enabled and allow()):
            return enter(self)

    return patched(torch.autocast, '__enter__', checked_enter)


def wrapped_foreach_steps(around: Callable[..., None]) -> ContextManager[None]:
    """Send the foreach form of each of torch's optimizers through `around(step, ...)`."""
    return entered(
        patched(module, name, functools.partial(around, getattr(module, name)))
        for module, name in _foreach_steps()
    )


@functools.lru_cache(maxsize=None)
def _foreach_steps() -> list[tuple[Any, str]]:
    modules = [one for name, one in list(sys.modules.items()) if name.startswith('torch.optim.')]
    return [
        (one, name) for one in modules for name in vars(one) if name.startswith('_multi_tensor_')
    ]


def regrouped(optimizer: Any, regroup: Callable[[Any], Any]) -> ContextManager[None]:
    """The loop in torch's `step` gets `regroup(optimizer)` as its groups, unless that is None.

    It runs on a stand-in that shares the optimizer's state, so nothing else can see those groups.
    A compiled step is left alone, and so is one with a closure, whose gradients are still to come.
    """
    if _is_compiling():
        return nullcontext()
    # Ours isn't put in the table: torch lets only the last hook there remove itself as it runs.
    hooks, ours = optimizer._optimizer_step_pre_hooks, [_last_pre_hook(regroup)]
    return patched(hooks, 'values', lambda: chain(type(hooks).values(hooks), ours))


@functools.lru_cache(maxsize=None)
def _last_pre_hook(regroup: Callable[[Any], Any]) -> Callable[..., Any]:
    def hook(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if _is_compiling() or any(one is not None for one in (*args[1:], *kwargs.values())):
            return None
        callers = (frame.f_globals.get('__name__') for frame, _ in traceback.walk_stack(None))
        if 'torch._dynamo.eval_frame' in callers or (groups := regroup(optimizer)) is None:
            return None
        stand_in = object.__new__(type(optimizer))
        vars(stand_in).update(vars(optimizer), param_groups=groups)
        arguments = _StepArguments(args)
        arguments.unpacked = (stand_in, *args[1:])
        return arguments, kwargs

    return hook


class _StepArguments(tuple):
    """torch unpacks them once for the step. Its post-hooks then find the real optimizer in them."""

    unpacked: tuple[Any, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).pop('unpacked', None) or self[:])


def fetching_through(
    loader: DataLoader[Any], dataset: Any, collate: Any, around: Callable[[Any], Any]
) -> ContextManager[None]:
    """The loader's new iterators use `dataset(its own)`, `collate(its own)` and `around_next`.

    The loader keeps its own, so hooks still find and change them there.
    """
    make = loader._get_iterator
    replace_around(loader._iterator, around)  # persistent workers outlast a run

    def make_iterator() -> Any:
        own = {name: vars(loader)[name] for name in ('dataset', 'collate_fn')}
        # A loader refuses to have its dataset set.
        vars(loader).update(dataset=dataset(own['dataset']), collate_fn=collate(own['collate_fn']))
        try:
            iterator = make()
        finally:
            vars(loader).update(own)
        around_next(iterator, around)
        return iterator

    return patched_method(loader, '_get_iterator', make_iterator)


class _Next:
    def __init__(self, iterator: Any, around: Callable[[Any], Any], inner: Any) -> None:
        # With a strong reference, its workers would stay until the next garbage collection.
        self._fetch = weakref.WeakMethod(iterator._next_data)
        self.around, self._inner = around, inner

    def __call__(self) -> Any:
        fetch = self._fetch()
        return self.around(fetch if self._inner is None else lambda: self._inner(fetch))


def around_next(iterator: Any, around: Callable[[Any], Any], inner: Any = None) -> None:
    """Each batch of a loader's iterator becomes `around(a function that fetches the next)`.

    `inner` is another such function, which goes inside it and is never replaced.
    """
    iterator._next_data = _Next(iterator, around, inner)


def replace_around(iterator: Any, around: Callable[[Any], Any]) -> bool:
    """Return whether the iterator had one from `around_next`."""
    if not isinstance(fetch := getattr(iterator, '_next_data', None), _Next):
        return False
    fetch.around = around
    return True


def redirect(iterator: Any, dataset: Any, collate: Any) -> None:
    """As `fetching_through`, for an iterator that exists already and has no workers."""
    fetcher = iterator._dataset_fetcher
    fetcher.dataset, fetcher.collate_fn = dataset(fetcher.dataset), collate(fetcher.collate_fn)


def recorded_indices(iterator: Any) -> dict[int, Any]:
    """From now on, the indices of each batch that goes to a worker, by the batch's number."""
    found: dict[int, Any] = {}
    batches = enumerate(iterator._sampler_iter, iterator._send_idx)
    iterator._sampler_iter = (found.setdefault(number, indices) for number, indices in batches)
    return found


def stop_workers(loader: DataLoader[Any]) -> None:
    """Make a loader with persistent workers start new ones for its next iterator."""
    loader._iterator = None
