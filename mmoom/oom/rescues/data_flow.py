"""Follow the model's outputs through a pass, and see where values of different samples meet.

Two passes tell which sizes belong to the batch: one on some samples, and one on each of them twice.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Hashable, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mmoom.utils.patching import patched
from mmoom.utils.tensors import is_strided
from mmoom.utils.torch_private import OperatorMode, is_view, is_weight, storage_id, storage_of
from mmoom.utils.trees import tensors_in

# With each sample twice, what belongs to one sample doubles, and a table of pairs grows fourfold.
_DOUBLED, _PAIRWISE = 1.9, 3.5
_TAKES_NO_VALUES = re.compile(r'new_\w+|\w+_like')
_SUMS = re.compile(r'sum|mean|logsumexp|norm|linalg_vector_norm')
_SECOND_MOMENTS = re.compile(r'(std|var)(_mean)?|mm')
_ALONG_A_VECTOR = re.compile(r'(log)?cumsum(exp)?|(log_)?softmax')


class _Origin(NamedTuple):
    """The lines that a tensor came from, with a bit for each.

    live: those since the last layer with weights, which its gradient would pass through.
    """

    lines: int = 0
    live: int = 0


@dataclass
class _Line:
    """One operator in one line of code. `taken` and `given` are its largest sizes."""

    name: str = ''
    bit: int = 0
    calls: int = 0
    taken: int = 0
    given: int = 0
    live: int = 0
    takes_a_vector: bool = False


class DataFlow(OperatorMode):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self._weights = {_key(parameter) for parameter in parameters if is_strided(parameter)}
        self._lines: dict[Hashable, _Line] = defaultdict(_Line)
        self._origins: dict[int, _Origin] = {}
        self._seen: dict[int, StorageWeakRef] = {}  # so that no new storage gets an old one's id
        self._in_scalars = _Origin()
        self._without_gradients = 0

    @contextmanager
    def followed(self) -> Iterator[None]:
        """The pass has no gradients, so it must be told where the model itself turns them off."""
        enter, leave = torch.no_grad.__enter__, torch.no_grad.__exit__

        def counted(method: Any, change: int) -> Any:
            def call(*args: Any) -> Any:
                self._without_gradients += change
                return method(*args)

            return call

        on_enter = patched(torch.no_grad, '__enter__', counted(enter, 1))
        with on_enter, patched(torch.no_grad, '__exit__', counted(leave, -1)), self:
            yield

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = operator.__name__.split('.')[0].strip('_')
        # A copy, since origins are kept by storage. This pass is rolled back, so it harms nothing.
        is_cut_off = name == 'detach' and is_strided(args[0]) and _key(args[0]) in self._origins
        result = args[0].clone() if is_cut_off else operator(*args, **kwargs)
        if is_view(operator) and not is_cut_off:
            return result
        # Models add `x.sum() * 0`, so that DDP sees a gradient for x.
        is_zero = name == 'mul' and any(type(one) in (int, float) and one == 0 for one in args)
        inputs = [] if is_zero or _TAKES_NO_VALUES.fullmatch(name) else _ordinary((args, kwargs))
        origin = self._origin_of(name, inputs, _ordinary(result))
        for tensor in _ordinary(result):
            own = origin if tensor.is_floating_point() else origin._replace(live=0)
            if any(_key(tensor) == _key(one) for one in inputs):  # changed in place
                own = _joined([own, self._origins.get(_key(tensor), _Origin())])
            self._origins[_key(tensor)] = own
            if _key(tensor) not in self._seen:
                self._seen[_key(tensor)] = StorageWeakRef(storage_of(tensor))
            if not tensor.dim() and tensor.is_floating_point():
                self._in_scalars = _joined([self._in_scalars, own])
        return result

    def mixes_samples(self, of_half: DataFlow) -> bool:
        """Does a table of pairs, or a statistic of the batch, go into a loss?"""
        statistics, growing = 0, []
        for key, line in self._lines.items():
            if (half := of_half._lines.get(key)) is None or not half.given:
                continue
            if line.bit & self._in_scalars.lines and line.given > _PAIRWISE * half.given:
                return True
            if not line.bit & self._in_scalars.live or line.calls != half.calls:
                continue
            grows = line.given > _DOUBLED * half.given
            reduces = line.taken > _DOUBLED * half.taken and line.given == half.given
            if grows and line.takes_a_vector and _ALONG_A_VECTOR.fullmatch(line.name):
                return True
            if reduces and _SECOND_MOMENTS.fullmatch(line.name):
                return True
            statistics |= line.bit if reduces and _SUMS.fullmatch(line.name) else 0
            growing += [line] * grows
        # Every loss ends in a sum over the batch. It compares if that goes back to each sample.
        return any(line.live & statistics for line in growing)

    def _origin_of(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> _Origin:
        origin = _joined(self._origins.get(_key(one), _Origin()) for one in inputs)
        has_weights = any(_key(one) in self._weights or is_weight(one) for one in inputs)
        if not has_weights and not origin.lines:
            return origin
        line = self._lines[name, _calling_lines()]
        line.name, line.bit = name, line.bit or 1 << len(self._lines)
        line.calls += 1
        line.taken = max(line.taken, *map(Tensor.numel, inputs))
        line.given = max([line.given, *map(Tensor.numel, outputs)])
        line.takes_a_vector = inputs[0].dim() == 1
        if name == 'detach' or self._without_gradients or not (has_weights or origin.live):
            return _Origin(origin.lines | line.bit)
        live = 0 if has_weights else origin.live  # before a layer, a statistic only normalises
        line.live |= live
        return _Origin(origin.lines | line.bit, live | line.bit)


def _joined(origins: Iterable[_Origin]) -> _Origin:
    lines = live = 0
    for origin in origins:
        lines, live = lines | origin.lines, live | origin.live
    return _Origin(lines, live)


def _ordinary(tree: Any) -> list[Tensor]:
    return list(filter(is_strided, tensors_in(tree)))


def _key(tensor: Tensor) -> int:
    return storage_id(storage_of(tensor))


def _calling_lines() -> Hashable:
    """With its callers, since one helper may serve several losses."""
    frames = traceback.walk_stack(sys._getframe())
    return tuple(
        (frame.f_code, line)
        for frame, line in frames
        if not str(frame.f_globals.get('__name__')).startswith(('torch.', 'mmoom.'))
    )
