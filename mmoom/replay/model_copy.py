"""All of a model that its next step depends on, as plain data."""

from __future__ import annotations

import json
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mmoom.rollback.forward_state import RandomState
from mmoom.rollback.objects import ATOMS
from mmoom.step.context import RunContext
from mmoom.utils.tensors import are_identical, is_strided
from mmoom.utils.torch_private import own_attributes
from mmoom.utils.trees import leaves


def state_of(context: RunContext) -> dict[str, Any]:
    """Hooks set plain attributes, such as `training`, a loss's switch or the next random size."""
    scaler = context.scaler
    return dict(
        tensors=_tensors(context),
        frozen=[name for name, one in context.model.named_parameters() if not one.requires_grad],
        attributes=attributes_of(context.model),
        scaler=scaler.state_dict() if scaler is not None else {},
        random={'cuda': None, **RandomState(context.device).values},
    )


def attributes_of(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {name: _plain(module) for name, module in model.named_modules()}


def text_of(config: Any) -> str:
    """A model's config in a form that can be compared, and can't be run."""
    return json.dumps(config, default=str, skipkeys=True)


@torch.no_grad()
def load_state(context: RunContext, state: dict[str, Any]) -> None:
    model, saved = context.model, state['tensors']
    for name, parameter in model.named_parameters():
        if name not in saved or saved[name].shape != parameter.shape:
            raise ValueError(f"the config's model is not the saved one: {name} doesn't match.")
        parameter.requires_grad_(name not in state['frozen'])
    for name, tensor in _tensors(context).items():
        if name in saved:
            tensor.data = saved[name].to(tensor.device)
    for name, module in model.named_modules():
        for key in _plain(module).keys() & state['attributes'].get(name, {}).keys():
            setattr(module, key, state['attributes'][name][key])
    if context.scaler is not None and state['scaler']:
        context.scaler.load_state_dict(state['scaler'])
    generators = RandomState(context.device)
    generators.values = state['random']
    generators.restore()


def leave_out_changes(state: dict[str, Any], original: nn.Module, changed: nn.Module) -> None:
    """The settings in which two new models differ are a fix to try, which `state` would undo."""
    modules, buffers = dict(original.named_modules()), dict(original.named_buffers())
    for name, module in changed.named_modules():
        before = _plain(modules[name]) if name in modules else {}
        for key, value in _plain(module).items():
            if before.get(key, value) != value:
                state['attributes'].get(name, {}).pop(key, None)
    for name, buffer in changed.named_buffers():
        if name in buffers and not are_identical(buffer, buffers[name]):
            state['tensors'].pop(name, None)


def leave_out_settings(state: dict[str, Any], model: nn.Module) -> None:
    """For a model of another config than the run's. What training didn't change is a setting."""
    for name, at_start in state.get('attributes_at_start', {}).items():
        saved = state['attributes'].get(name, {})
        for key in [key for key in saved if key in at_start and at_start[key] == saved[key]]:
            if key != 'training':
                del saved[key]
    learnt = model.state_dict().keys()
    for name in dict(model.named_buffers()).keys() - learnt:
        state['tensors'].pop(name, None)


def _tensors(context: RunContext) -> dict[str, Tensor]:
    named = chain(context.model.named_parameters(), context.model.named_buffers())
    return {name: tensor for name, tensor in named if is_strided(tensor)}


def _plain(module: Any) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        is_atom = type(value) in ATOMS - {bytes, complex}
        return is_atom or (type(value) is tuple and {*map(type, leaves(value))} <= {int, float})

    return {name: value for name, value in own_attributes(module).items() if is_plain(value)}
