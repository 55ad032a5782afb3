"""Run a call that needs no gradient on the host, if it doesn't fit on the device.

Such calls are assigners and matchers, whose memory grows with an image's boxes. They are found in
the traceback of a failed attempt: the innermost calls that belong to nothing with parameters.
"""

from __future__ import annotations

import functools
import inspect
import sys
from contextlib import suppress
from itertools import chain
from types import FrameType, FunctionType, MethodType
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from mmoom.diagnose.allocator import Reading, reading_in
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.memory.budget import Budget
from mmoom.memory.host_copies import is_apart_from_host
from mmoom.oom.rescues.host_precision import precision_of
from mmoom.rollback.fingerprints import fingerprints
from mmoom.rollback.forward_state import Attributes, RandomState
from mmoom.rollback.objects import copy_with, is_a, reachable
from mmoom.utils.autograd import frames_of, locals_of
from mmoom.utils.patching import entered, patched
from mmoom.utils.tensors import bytes_of
from mmoom.utils.torch_private import OperatorMode, versions
from mmoom.utils.trees import tensors_in

# A call with less of the memory in use is only the last straw, and recomputing is the better cure.
_HEAVY_SHARE = 0.2
_HOST = torch.device('cpu')


class HostRun(NamedTuple):
    name: str
    drew_random_numbers: bool
    error: str


class HostCalls:
    """`runs` lists those of the last attempt. With `is_last_resort`, light calls move too."""

    def __init__(self, device: torch.device, budget: Budget, exact_only: bool) -> None:
        self.runs: list[HostRun] = []
        self.is_last_resort = False
        self._device, self._budget, self._exact_only = device, budget, exact_only
        self._targets: dict[tuple[Any, str], None] = {}
        self._found: dict[tuple[Any, str], None] = {}
        self._is_inside = False

    def learn(self, error: Exception, reading: Reading | None) -> bool:
        """Return whether there is a new call to try on the host."""
        frames = _frames_without_parameters(error)
        if not is_apart_from_host(self._device) or not self._is_worth_moving(
            error, reading, len(frames)
        ):
            return False
        new = {one: None for one in _targets_among(frames) if one not in self._targets}
        self._found.update(new)
        return bool(new)

    def use_found(self) -> None:
        """No call moves before this, so none does in a retry whose `runs` nobody reports."""
        self._targets.update(self._found)

    def applied(self) -> ContextManager[None]:
        self.runs = []
        return entered(
            patched(owner, name, self._wrap(getattr(owner, name))) for owner, name in self._targets
        )

    def _is_worth_moving(self, error: Exception, reading: Reading | None, frames: int) -> bool:
        if self.is_last_resort or not frames:
            return bool(frames)
        request = (reading and reading.request) or 0
        own = [one for one in tensors_in(list(locals_of(error, frames))) if not one.requires_grad]
        return bytes_of(own) + request >= _HEAVY_SHARE * self._budget.in_use()

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return function(*args, **kwargs)
            given = [item for item in reachable([(args, kwargs)]) if isinstance(item, Tensor)]
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
                return function(*args, **kwargs)
            with patched(self, '_is_inside', True):
                return self._run(function, args, kwargs, given)

        return call

    def _run(self, function: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        before, rng = versions(given), RandomState(self._device)
        own = Attributes(one for one in args[:1] if hasattr(type(one), function.__name__))
        try:
            return function(*args, **kwargs)
        except Exception as error:
            is_repeatable = is_out_of_memory(error) and versions(given) == before
            if not is_repeatable:
                raise
            text = str(error)
            if not self._is_worth_moving(error, reading_in(text), len(frames_of(error))):
                raise
        # Only here are the failed call's tensors gone.
        rng.restore()
        own.restore()
        with suppress(Exception):
            result = _on_host(function, args, kwargs, self._device)
            drew = RandomState(self._device).fingerprint() != rng.fingerprint()
            if not (drew and self._exact_only):
                result = copy_with(lambda tensor: tensor.to(self._device), result)
                self.runs.append(HostRun(function.__qualname__, drew, text))
                return result
        # The host is no help. Let it fail on the device again, with a traceback that says where.
        rng.restore()
        own.restore()
        return function(*args, **kwargs)


def _on_host(function: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    args, kwargs = copy_with(lambda tensor: tensor.to(_HOST), (args, kwargs))
    given = {'': reachable([args, kwargs])}
    before = fingerprints(given)
    with _OnlyHost(), precision_of(device):
        result = function(*args, **kwargs)
    if fingerprints(given) != before:
        raise RuntimeError('it changes its arguments, and got copies of them')
    return result


class _OnlyHost(OperatorMode):
    """A call that reaches the device by itself may run a part of the model a second time."""

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if any(tensor.device != _HOST for tensor in tensors_in((args, kwargs))):
            raise RuntimeError('it uses tensors of its own on the device')
        return operator(*args, **kwargs)


def _frames_without_parameters(error: Exception) -> list[FrameType]:
    found: list[FrameType] = []
    for frame in frames_of(error):
        owner: Any = frame.f_locals.get('self')
        weights = chain(owner.parameters(), owner.buffers()) if is_a(owner, nn.Module) else ()
        has_weights = any(True for _ in weights)
        found = [] if has_weights else [*found, frame]
    return found


def _targets_among(frames: Sequence[FrameType]) -> Iterator[tuple[Any, str]]:
    """Each function's name, with the class or the Python module in which it can be replaced."""
    for frame in frames:
        name, caller = frame.f_code.co_name, frame.f_back or frame
        modules = [sys.modules.get(one.f_globals.get('__name__', '')) for one in (caller, frame)]
        if str(frame.f_globals.get('__name__')).partition('.')[0] in ('torch', 'mmoom'):
            continue
        if not _is_known_to(caller, frame):  # an operator has called back into Python
            return
        for owner in (*type(frame.f_locals.get('self')).__mro__, *filter(None, modules)):
            function = vars(owner).get(name)
            if type(function) is FunctionType and _code_of(function) is frame.f_code:
                yield owner, name
                break


def _is_known_to(caller: FrameType, frame: FrameType) -> bool:
    held = [
        *caller.f_locals.values(),
        *getattr(caller.f_locals.get('self'), '__dict__', {}).values(),
    ]
    owner = frame.f_locals.get('self', frame)
    is_held = any(one is owner or _code_of(one) is frame.f_code for one in held)
    return is_held or frame.f_code.co_name in caller.f_code.co_names


def _code_of(value: Any) -> Any:
    return inspect.unwrap(value).__code__ if type(value) in (FunctionType, MethodType) else None
