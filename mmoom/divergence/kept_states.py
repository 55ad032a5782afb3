"""Earlier states of the weights, buffers, optimizer, scaler and EMA, kept on the host."""

from __future__ import annotations

import functools
from typing import Any, Callable, Collection, Mapping, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mmoom.divergence.edits import Key
from mmoom.divergence.history import History
from mmoom.memory.host_copies import copy_to_host
from mmoom.memory.host_limits import share_of_free_memory
from mmoom.step.context import RunContext
from mmoom.utils.tensors import bytes_of, is_strided, write_into
from mmoom.utils.torch_private import local_shard
from mmoom.utils.trees import map_children, tensors_in

# Copies get rarer as the run gets longer, so a rewind loses a small share of it.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 20, 200
# The trouble may have begun this many steps before it showed.
_MARGIN = 20
_HOST_SHARE = 0.5  # of the free memory

Result = TypeVar('Result')


class _Copy(NamedTuple):
    values: Tensor
    device: torch.device


class KeptState:
    """The state from before `iteration`. Taking it makes no host sync."""

    @torch.no_grad()
    def __init__(self, context: RunContext, history: History) -> None:
        self.iteration, self.level = context.journal.iteration, history.level
        self.history = history.state_dict()
        self._context = context
        self._weights = [_copied(_tensors_of(module)) for module in _modules(context)]
        self._optimizers = {one: _copied(dict(one.state)) for one in _optimizers(context)}
        self._scalers = {one: _copied(_own_tensors(one)) for one in context.scalers}
        # Before its first step a scaler has no tensors, and afterwards `state_dict` waits for them.
        new = (one for one in context.scalers if not _own_tensors(one))
        self._new_scalers = [(one, one.state_dict()) for one in new if one.is_enabled()]

    @torch.no_grad()
    def restore(self) -> None:
        context = self._context
        for module, copies in zip(_modules(context), self._weights):
            _write(_tensors_of(module), copies)
        for optimizer in _optimizers(context):  # one that was added since had no state
            optimizer.state.clear()
            optimizer.state.update(_on_device(self._optimizers.get(optimizer, {})))
        for scaler, copies in self._scalers.items():
            _write(_own_tensors(scaler), copies)
        for scaler, state in self._new_scalers:
            scaler.load_state_dict(state)

    def load_parameters(self) -> None:
        write_parameters(self._context.model, self._weights[0])

    @torch.no_grad()
    def adopt(self, keys: Collection[Any]) -> None:
        """Take the present values of these tensors of the model, and their optimizer state."""
        present = _tensors_of(self._context.model)
        self._weights[0].update(_copied({key: present[key] for key in keys if key in present}))
        for optimizer, state in self._optimizers.items():
            for key in keys:
                state.pop(key, None)
            state.update(
                _copied({key: optimizer.state[key] for key in keys if key in optimizer.state})
            )


class KeptStates:
    """At most two, so that one is old enough when the newer was taken too late."""

    def __init__(self, context: RunContext) -> None:
        self.states: list[KeptState] = []
        self._context = context
        self._last_try = -_LONGEST_INTERVAL
        self._has_warned = False

    def intervals_waited(self) -> int:
        at = self._context.journal.iteration
        interval = min(max(at // 10, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        return abs(at - self._last_try) // interval

    def keep(self, history: History) -> None:
        """All ranks call it together, and keep states of the same iterations."""
        context, size = self._context, _bytes_to_keep(self._context)
        self._last_try = context.journal.iteration
        room = share_of_free_memory() + size * len(self.states)
        count = -context.peers.highest(-min(2, int(room * _HOST_SHARE / max(size, 1))))[0]
        del self.states[: max(0, len(self.states) + 1 - count)]
        if state := self._new(history, has_room=bool(count)):
            self.states.append(state)
        if not count and not self._has_warned:
            self._has_warned = True
            message = (
                'the host has no room for a copy of the weights and the optimizer. Spikes are '
                "still skipped, but a run that diverges can't be rewound until there is room."
            )
            context.journal.record('divergence', 'warn', message, bytes=size)

    def spare(self, history: History) -> KeptState | None:
        """One more for the caller, if every rank has room. All ranks call it together."""
        has_room = _bytes_to_keep(self._context) < share_of_free_memory() * _HOST_SHARE
        return self._new(history, has_room)

    def before(self, trouble: int) -> KeptState | None:
        """The newest that is well before this iteration, or else the oldest."""
        older = [state for state in self.states if state.iteration + _MARGIN <= trouble]
        return older[-1] if older else next(iter(self.states), None)

    def go_back_to(self, state: KeptState) -> None:
        state.restore()
        self.states = [one for one in self.states if one.iteration <= state.iteration]
        self._last_try = self._context.journal.iteration

    def _new(self, history: History, has_room: bool) -> KeptState | None:
        take = functools.partial(KeptState, self._context, history)
        return on_every_rank(self._context, 'keep a state to rewind to', take, has_room)


def copy_parameters(model: nn.Module) -> dict[Key, _Copy]:
    return _copied({one: one for one in model.parameters()})


@torch.no_grad()
def write_parameters(model: nn.Module, copies: Mapping[Key, _Copy]) -> None:
    _write({one: one for one in model.parameters()}, copies)


def on_every_rank(
    context: RunContext, task: str, take_copy: Callable[[], Result], has_room: bool = True
) -> Result | None:
    """The copy, or None if any rank could not take its own. All ranks call it together."""
    copy = None
    if has_room:
        with context.journal.optional(task):
            copy = take_copy()
    return None if context.peers.highest(copy is None)[0] else copy


def _bytes_to_keep(context: RunContext) -> int:
    weights = [_tensors_of(module) for module in _modules(context)]
    tensors = tensors_in([weights, [one.state for one in _optimizers(context)]])
    # torch rounds pinned memory up to a power of two.
    return sum(1 << (bytes_of(t) - 1).bit_length() if t.is_cuda else bytes_of(t) for t in tensors)


def _modules(context: RunContext) -> list[nn.Module]:
    return [context.model, *context.averages]


def _optimizers(context: RunContext) -> list[Optimizer]:
    """One that shards its state, or looks ahead, has another inside."""
    held = (value for one in context.optimizers for value in vars(one).values())
    return [*context.optimizers, *(value for value in held if isinstance(value, Optimizer))]


def _tensors_of(model: nn.Module) -> dict[Key, Tensor]:
    found: dict[Key, Tensor] = {parameter: parameter for parameter in model.parameters()}
    for module in model.modules():
        found.update({(module, name): one for name, one in module.named_buffers(recurse=False)})
    return {key: tensor for key, tensor in found.items() if is_strided(local_shard(tensor))}


def _own_tensors(owner: Any) -> dict[str, Tensor]:
    attributes = getattr(owner, '__dict__', {})
    return {name: value for name, value in attributes.items() if isinstance(value, Tensor)}


def _copied(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return _Copy(copy_to_host(tree), tree.device)
    return map_children(_copied, tree)


def _on_device(tree: Any) -> Any:
    if isinstance(tree, _Copy):
        return tree.values.to(tree.device, copy=True)
    return map_children(_on_device, tree)


def _write(tensors: Mapping[Any, Tensor], copies: Mapping[Any, _Copy]) -> None:
    """A buffer that has another shape by now is a cache, which its module manages."""
    for name, tensor in tensors.items():
        if name in copies and copies[name].values.shape == tensor.shape:
            write_into(tensor, copies[name].values)
