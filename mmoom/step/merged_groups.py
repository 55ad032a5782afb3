"""Step an optimizer's groups that have equal settings together.

After our last host sync, a GPU is idle until the optimizer's kernels are launched. `paramwise_cfg`
makes a group of each parameter, and torch launches about nine kernels for each group.
"""

from __future__ import annotations

import weakref
from contextlib import nullcontext, suppress
from itertools import chain
from operator import itemgetter
from typing import Any, ContextManager, Dict, Hashable, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.rollback.optimizers import Updater
from mmoom.step.monitor import Monitor
from mmoom.step.recipe import Recipe
from mmoom.step.transaction import Transaction
from mmoom.utils.patching import entered
from mmoom.utils.torch_patches import CAN_REGROUP, regrouped

Group = Dict[str, Any]

# The most temporaries that a foreach step holds for each parameter. Only optimizers that treat each
# parameter on its own are here: ASGD takes the first one's rate for a whole group.
_TEMPORARIES: dict[type, int] = {
    optim.SGD: 1,
    optim.Adam: 2,
    optim.AdamW: 2,
    optim.Adadelta: 4,
    optim.Adagrad: 4,
    optim.Adamax: 4,
    optim.NAdam: 4,
    optim.RAdam: 4,
    optim.RMSprop: 4,
    optim.Rprop: 4,
}
# The kernels of a group this large take much longer than their launches.
_MOST_BYTES = 2**28
# CUDA's allocator rounds sizes up to 512 bytes, and has a pool of its own for those up to 1 MiB.
_ALIGNMENT, _SMALL = 512, 2**20
_SHORT_OF_MEMORY: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# It has the optimizers whose last step was merged, and any survey for their next.
_SURVEYS: weakref.WeakKeyDictionary[Optimizer, _Survey | None] = weakref.WeakKeyDictionary()


def merged_groups(optimizer: Optimizer) -> ContextManager[None]:
    """The update is the same bit for bit. A subclass may read its groups, so it is left alone."""
    if CAN_REGROUP and type(optimizer) in _TEMPORARIES and len(optimizer.param_groups) > 1:
        return regrouped(optimizer, _groups_to_step)
    return nullcontext()


class MergingMonitor(Monitor):
    """It surveys the tensors before the host sync, while the GPU is still busy with backward."""

    def __init__(self, step: Transaction, recipe: Recipe) -> None:
        self._context = step.context
        self._is_next = step.work.closes_window and not step.context.has_several_optimizers

    def before_update(self, updater: Updater) -> None:
        self._survey(updater.optimizer)

    def after_backward(self) -> None:
        if self._is_next:
            self._survey(self._context.optimizer)

    def around_update(self) -> ContextManager[None]:
        return entered(map(merged_groups, self._context.optimizers))

    def _survey(self, optimizer: Optimizer) -> None:
        if type(optimizer) in _TEMPORARIES and optimizer in _SURVEYS:
            with suppress(RuntimeError):  # the step will meet it again
                _SURVEYS[optimizer] = _Survey(optimizer)


def _groups_to_step(optimizer: Optimizer) -> list[Group] | None:
    """None if the optimizer's own are to be used."""
    survey, groups = _SURVEYS.pop(optimizer, None), optimizer.param_groups
    if optimizer in _SHORT_OF_MEMORY:
        return None
    try:
        settings = _numbered(_settings(optimizer.defaults, groups))
        if len(set(settings)) == len(groups):
            return None
        if survey is None or survey.identities != _identities(groups):
            survey = _Survey(optimizer)
    except (KeyError, TypeError, RuntimeError):  # a setting or a tensor of some unusual kind
        return None
    merges = _merges(groups, settings, survey.contents)
    if not (joined := [merge for merge in merges if merge.count > 1]) or survey.shares_memory:
        return None
    if not all(merge.has_room(_TEMPORARIES[type(optimizer)]) for merge in joined):
        _SHORT_OF_MEMORY.add(optimizer)  # each failed try makes the allocator empty its cache
        return None
    _SURVEYS[optimizer] = None
    return [merge.group for merge in merges]


class _Contents(NamedTuple):
    """A group's parameters that have gradients. `kind` is None if the group must stay apart."""

    parameters: list[Tensor]
    kind: Hashable | None
    sizes: list[int]


class _Survey:
    """What a merge depends on, but for the settings. It holds while the `identities` do."""

    def __init__(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        self.identities = _identities(groups)
        self.contents = [_contents_of(group, optimizer) for group in groups]
        self.shares_memory = _share_memory(groups)


def _identities(groups: Sequence[Group]) -> list[tuple[int, int, int]]:
    """Clipping, DDP or a step hook may replace gradients."""
    return [(id(group), id(one), id(one.grad)) for group in groups for one in group['params']]


def _contents_of(group: Group, optimizer: Optimizer) -> _Contents:
    updated = [parameter for parameter in group['params'] if parameter.grad is not None]
    kinds = {_kind_of(parameter, optimizer, group) for parameter in updated}
    if len(kinds) != 1 or None in kinds or group.get('differentiable'):
        return _Contents(updated, None, [])
    return _Contents(updated, kinds.pop(), [parameter.nbytes for parameter in updated])


def _numbered(values: Iterable[Hashable]) -> list[int]:
    """Equal values get the same number."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _settings(defaults: Group, groups: Sequence[Group]) -> Iterator[Hashable]:
    """A tensor equals only itself. Types count too: NumPy's float32 rounds where a float won't."""
    pairs = [name for name, value in defaults.items() if isinstance(value, (list, tuple))]
    singles = itemgetter(*(name for name in defaults if name not in pairs))
    for group in groups:
        values = (*singles(group), *chain.from_iterable(map(group.__getitem__, pairs)))
        yield values, tuple(map(type, values))


class _Merge:
    """A group that takes in others. `sizes` has its parameters' bytes."""

    def __init__(self, like: Group) -> None:
        self.group: Group = dict(like, params=[])
        self.sizes: list[int] = []
        self.count = self.size = 0

    def add(self, parameters: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self.group['params'] += parameters
        self.sizes += sizes
        self.count += 1
        self.size += sum(sizes)

    def has_room(self, temporaries: int) -> bool:
        """An update can't be retried, so first try to allocate what it will."""
        device, foreach = self.group['params'][0].device, self.group.get('foreach')
        if self.group.get('fused') or not (device.type != 'cpu' if foreach is None else foreach):
            return True
        blocks = list(_packed(self.sizes)) * temporaries

        def allocate() -> list[Tensor]:
            return [torch.empty(size, dtype=torch.uint8, device=device) for size in blocks]

        return if_it_fits(allocate) is not None


def _merges(
    groups: Sequence[Group], settings: Sequence[int], contents: Sequence[_Contents]
) -> list[_Merge]:
    merges: list[_Merge] = []
    growing: dict[Hashable, _Merge] = {}
    for group, its_settings, (parameters, kind, sizes) in zip(groups, settings, contents):
        if not parameters:
            continue
        merge = None if kind is None else growing.get((its_settings, kind))
        if merge is None or merge.size + sum(sizes) > _MOST_BYTES:
            merge = growing[its_settings, kind] = _Merge(group)
            merges.append(merge)
        merge.add(parameters, sizes)
    return merges


def _kind_of(parameter: Tensor, optimizer: Optimizer, group: Group) -> Hashable | None:
    """None for one that would send a whole group to other kernels, which may round differently.

    CUDA's foreach kernels take only plain, dense tensors whose strides agree.
    """
    gradient: Any = parameter.grad
    if type(parameter) is not nn.Parameter or type(gradient) is not Tensor:
        return None
    if gradient.layout is not torch.strided or gradient.dtype is not parameter.dtype:
        return None
    strides = parameter.stride()
    if gradient.stride() != strides or not _is_dense(parameter):
        return None
    state = [one for one in optimizer.state.get(parameter, {}).values() if isinstance(one, Tensor)]
    if not state and (type(optimizer) is not optim.SGD or group['momentum']):
        return None  # its first step also allocates the state
    if any(tensor.stride() not in (strides, ()) for tensor in state):  # () is a count of steps
        return None
    return parameter.device, parameter.dtype


def _is_dense(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and (
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch.channels_last)
        or tensor.is_contiguous(memory_format=torch.channels_last_3d)
    )


def _share_memory(groups: Sequence[Group]) -> bool:
    """Then the order of the groups matters, as it does for one parameter in two of them."""
    parameters = (parameter for group in groups for parameter in group['params'])
    plain = (one for one in parameters if type(one) in (nn.Parameter, Tensor))
    spans = sorted((one.data_ptr(), one.nbytes) for one in plain if one.layout is torch.strided)
    return any(start + size > after for (start, size), (after, _) in zip(spans, spans[1:]))


def _packed(sizes: Sequence[int]) -> Iterator[int]:
    """Fewer blocks that hold these, since each allocation takes the host's time."""
    filled = 0
    for size in sizes:
        if size > _SMALL:
            yield size
            continue
        rounded = -(-size // _ALIGNMENT) * _ALIGNMENT
        if filled + rounded > _SMALL:
            yield filled
            filled = 0
        filled += rounded
    yield filled
