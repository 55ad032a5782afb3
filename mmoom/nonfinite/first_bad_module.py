"""Find the first module whose output or gradient is non-finite.

It waits for the device at every module, so it runs only on a step that has already failed.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from mmoom.utils.autograd import SAFE_DEPTH, nodes_behind
from mmoom.utils.models import eager_modules
from mmoom.utils.tensors import floats_in
from mmoom.utils.trees import tensors_in


class Origin(NamedTuple):
    """`rows` says which indices of the output's first dimension were non-finite."""

    module: str
    sentence: str
    rows: Sequence[bool] = ()
    only_infinite: bool = False


class _Call(NamedTuple):
    name: str
    label: str
    input_range: str
    input_is_finite: bool


class Probe:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: list[_Call] = []
        self._nodes: set[Any] = set()
        self._hooks = ExitStack()
        self._forward: Origin | None = None
        self._backward: Origin | None = None

    @property
    def origin(self) -> Origin | None:
        if self._forward or self._backward or not self._calls:
            return self._forward or self._backward
        call = self._calls[-1]  # it never returned
        return Origin(call.name, f'It was raised inside {call.label}, {call.input_range}.')

    @contextmanager
    def attached(self) -> Iterator[None]:
        # DDP keeps the parameters' nodes for the whole run, and would keep our hooks on them.
        with self._hooks as stack:
            stack.callback(self._nodes.clear)
            for name, module in eager_modules(self._model).items():
                enter = functools.partial(self._enter, name)
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        if self._calls:  # so far, the caller's own operators made these
            self._watch_gradients(tensors_in(args), self._calls[-1])
        label = f'{name or "the model"} ({type(module).__name__})'
        self._calls.append(_Call(name, label, *_describe(floats_in(args))))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._calls.pop()
        outputs = floats_in(output)
        self._watch_gradients(tensors_in(output), call)
        bad = next((tensor for tensor in outputs if not tensor.isfinite().all()), None)
        if bad is None:
            # A mask's infinities, which a softmax absorbs, are not the cause.
            if outputs and self._forward and self._forward.only_infinite:
                self._forward = self._forward if call.input_is_finite else None
        elif self._forward is None:
            rows = ~bad.isfinite().reshape(len(bad), -1).all(1) if bad.dim() else None
            self._forward = Origin(
                call.name,
                f'The first non-finite output came from {call.label}, {call.input_range}.',
                [] if rows is None else rows.tolist(),
                only_infinite=not bad.isnan().any(),
            )

    def _watch_gradients(self, tensors: list[Tensor], call: _Call) -> None:
        for node in nodes_behind(tensors, self._nodes) if len(self._nodes) < SAFE_DEPTH else ():
            self._nodes.add(node)
            check = functools.partial(self._check_gradient, node.name(), call)
            self._hooks.enter_context(node.register_hook(check))

    def _check_gradient(self, operator: str, call: _Call, *gradients: Any) -> None:
        if self._backward is None and not all(g.isfinite().all() for g in floats_in(gradients)):
            self._backward = Origin(
                call.name,
                f'The first non-finite gradient came from {operator} in {call.label}, '
                f'{call.input_range}.',
            )


@torch.no_grad()
def _describe(inputs: list[Tensor]) -> tuple[str, bool]:
    if not inputs:
        return 'which had no floating-point input', True
    bad = sum(int((~tensor.isfinite()).sum()) for tensor in inputs)
    finite = [tensor[tensor.isfinite()] for tensor in inputs] if bad else inputs
    ends = [float(end) for tensor in finite if tensor.numel() for end in tensor.aminmax()]
    facts = [f'spans {min(ends):.3g} to {max(ends):.3g}'] if ends else []
    if bad:
        facts.append(f'already has {bad:,} non-finite value{"s" * (bad > 1)}')
    return f'whose input {" and ".join(facts)}', not bad
