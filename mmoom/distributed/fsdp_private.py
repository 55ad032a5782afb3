"""Every private name of FSDP2 that mmoom uses, as torch 2.13 has them.

`fully_shard` gives a module a state, which has groups of parameters that are gathered together.
The state whose forward runs first becomes the root of those inside it.
"""

from __future__ import annotations

import importlib
import sys
import weakref
from contextlib import suppress
from typing import Any, Callable, ContextManager, Iterable, NamedTuple

import torch
from torch import Tensor, nn

from mmoom.utils.patching import entered, patched

_GROUP_FILE = 'torch.distributed.fsdp._fully_shard._fsdp_param_group'
_STATES_FILE = 'torch.distributed._composable_state'
_OF_A_STATE = """_comm_ctx _device_handle _fsdp_param_groups _is_root _reset_iter_state
    _root_post_backward_final_callback _state_ctx"""
_OF_A_GROUP = """_all_gather_comm _orig_dtype _partial_reduce_output _reduce_scatter_comm
    _reset_iter_state _to_sharded all_reduce_grads device fsdp_params is_sharded is_unsharded
    lazy_init mesh_info post_backward reduce_grads reshard_after_backward"""
_OF_A_PARAMETER = """_orig_size _setattr_on_modules _sharded_post_forward_param _unsharded_param
    free_unsharded_param is_dtensor sharded_param unsharded_accumulated_grad"""


def is_sharded_module(module: nn.Module) -> bool:
    """By its class's name, which needs no import, and is the same in every version of torch."""
    return any(kind.__name__ == 'FSDPModule' for kind in type(module).__mro__)


def missing_names(modules: Iterable[nn.Module]) -> list[str]:
    """Those that this version of torch lacks."""
    try:
        states = _states_of(modules)
        owners = [
            (importlib.import_module(_GROUP_FILE), 'foreach_reduce'),
            (importlib.import_module(_STATES_FILE), '_module_state_mapping'),
            (states[0], _OF_A_STATE),
            (states[0]._state_ctx, 'all_states is_last_backward'),
            *((group, _OF_A_GROUP) for group in groups_of(states)[:1]),
            *((group.fsdp_params[0], _OF_A_PARAMETER) for group in groups_of(states)[:1]),
        ]
    except (AttributeError, ImportError) as error:
        return [str(error)]
    # Some are only declared until the first forward.
    return [
        f'{type(owner).__name__}.{name}'
        for owner, names in owners
        for name in names.split()
        if not hasattr(owner, name) and name not in getattr(type(owner), '__annotations__', ())
    ]


def states_in(model: nn.Module) -> list[Any]:
    return _states_of(filter(is_sharded_module, model.modules()))


def _states_of(modules: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules))


def _registry() -> Any:
    """Each module's state. It is empty in most runs, which need import nothing for it."""
    return getattr(sys.modules.get(_STATES_FILE), '_module_state_mapping', {})


def modules_in_process() -> list[nn.Module]:
    return list(filter(is_sharded_module, list(_registry())))


def states_in_process() -> list[Any]:
    """Also those of other models, such as a teacher that the step calls."""
    # Older versions of torch keep other things there, and have states that can't be reset.
    states = (one() for one in list(_registry().values()) if isinstance(one, weakref.ref))
    return list(dict.fromkeys(one for one in states if hasattr(one, '_reset_iter_state')))


def groups_in_process() -> list[Any]:
    return groups_of(states_in_process())


def groups_of(states: Iterable[Any]) -> list[Any]:
    return [group for state in states for group in state._fsdp_param_groups]


def has_tensor_parallelism(group: Any) -> bool:
    return any(parameter.is_dtensor for parameter in group.fsdp_params)


def ranks_of(group: Any) -> int:
    return group.mesh_info.mesh.size()


def own_transports(groups: Iterable[Any]) -> set[type]:
    """Classes that replace FSDP's usual collectives, and may not go through a ProcessGroup."""
    used = (one for group in groups for one in (group._all_gather_comm, group._reduce_scatter_comm))
    return {type(one) for one in used if not type(one).__name__.startswith('Default')}


def show_shards(groups: Iterable[Any]) -> None:
    """Let the modules hold their shards. What has been gathered stays in memory."""
    for group in groups:
        for parameter in () if group.is_sharded else group.fsdp_params:
            parameter._setattr_on_modules(parameter.sharded_param)


def show_gathered(groups: Iterable[Any]) -> None:
    """Undo `show_shards`."""
    for group in groups:
        for parameter in () if group.is_sharded else group.fsdp_params:
            name = '_unsharded_param' if group.is_unsharded else '_sharded_post_forward_param'
            parameter._setattr_on_modules(getattr(parameter, name))


def reshard(groups: Iterable[Any]) -> None:
    for group in groups:
        group._to_sharded()


def wait_for_device(states: Iterable[Any]) -> None:
    """For all of its streams."""
    for handle in {state._device_handle for state in states}:
        handle.synchronize()


def may_be_reducing(state: Any) -> bool:
    """After `set_is_last_backward(False)`, backward doesn't wait for its reductions."""
    return not state._state_ctx.is_last_backward


def reset(states: list[Any]) -> None:
    """Leave each as if no pass had begun: sharded, and without unreduced gradients."""
    for state in states:
        if state._is_root and vars(state._comm_ctx):  # it is empty if FSDP refused the model
            state._reset_iter_state()
    for state in states:
        for group in state._fsdp_param_groups:
            if state._is_root is None:  # `unshard` may come before the first forward
                group._reset_iter_state()
            elif not hasattr(group, '_orig_dtype'):  # the first forward failed in its set-up
                with suppress(Exception):  # it may be a faulty model that the step doesn't use
                    group.lazy_init()
            for parameter in group.fsdp_params:  # the group may have been gathered only in part
                parameter.free_unsharded_param()
    for place in unreduced_of(groups_of(states)):
        place.grad = None


class Unreduced:
    """Where FSDP keeps a gradient that it has yet to average. It has a parameter's interface."""

    def __init__(self, owner: Any, attribute: str, device: torch.device) -> None:
        self._owner, self._attribute, self.device = owner, attribute, device

    @property
    def grad(self) -> Tensor | None:
        return getattr(self._holder(), self._attribute, None)

    @grad.setter
    def grad(self, values: Tensor | None) -> None:
        if (holder := self._holder()) is not None:
            setattr(holder, self._attribute, values)

    def _holder(self) -> Any:
        """The gathered parameter is made in its module's first forward."""
        is_autograds = self._attribute == 'grad'
        return getattr(self._owner, '_unsharded_param', None) if is_autograds else self._owner


def unreduced_of(groups: Iterable[Any]) -> list[Unreduced]:
    """Whole gradients in the forward's or the reduction's dtype, and HSDP's sum in one replica."""
    return [place for group in groups for place in (*_whole_gradients(group), _partial_sum(group))]


def _whole_gradients(group: Any) -> list[Unreduced]:
    names = ('grad', 'unsharded_accumulated_grad')
    return [Unreduced(one, name, group.device) for one in group.fsdp_params for name in names]


def _partial_sum(group: Any) -> Unreduced:
    return Unreduced(group, '_partial_reduce_output', group.device)


class PartialSums(NamedTuple):
    """After `set_requires_all_reduce(False)`, a group keeps one vector of its shards' gradients.

    Only a backward through the same parameters, its `members`, finishes that reduction.
    """

    group_of: dict[Any, Any]
    members: dict[Any, list[Any]]

    @classmethod
    def of(cls, groups: Iterable[Any]) -> PartialSums:
        return cls({one: group for group in groups for one in group.fsdp_params}, {})

    def watched(self) -> ContextManager[None]:
        file = importlib.import_module(_GROUP_FILE)
        reduce: Callable[..., Any] = file.foreach_reduce

        def noting(parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
            *_, partial_sum = result = reduce(parameters, *args, **kwargs)
            if partial_sum is not None and parameters[0] in self.group_of:
                self.members[self.group_of[parameters[0]]] = list(parameters)
            return result

        return patched(file, 'foreach_reduce', noting)

    def feed_zeros(self, group: Any) -> None:
        if (partial_sum := _partial_sum(group).grad) is None:
            return
        if all(place.grad is None for place in _whole_gradients(group)):
            for parameter in self.members[group]:
                parameter.unsharded_accumulated_grad = partial_sum.new_zeros(parameter._orig_size)


def reduce_without_backward(states: Iterable[Any], partial_sums: PartialSums) -> None:
    """What FSDP does in a backward that ends a window."""
    flags = ('reduce_grads', 'all_reduce_grads', 'reshard_after_backward')
    for tree in dict.fromkeys(state._state_ctx for state in states if state._is_root is not None):
        groups = groups_of(tree.all_states)
        syncing = entered(patched(group, flag, True) for group in groups for flag in flags)
        with syncing, patched(tree, 'is_last_backward', True):
            for group in reversed(groups):
                partial_sums.feed_zeros(group)
                group.post_backward()
            tree.all_states[0]._root_post_backward_final_callback()
