"""Record what each module call saves for backward, in a forward pass that keeps none of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, Callable, ContextManager, Dict, NoReturn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from mmoom.rollback.forward_state import RandomState
from mmoom.utils import torch_private
from mmoom.utils.models import device_of, eager_modules
from mmoom.utils.patching import entered, wrapped_forwards
from mmoom.utils.tensors import bytes_of, storages_of
from mmoom.utils.trees import leaves, tensors_in

Storages = Dict[int, int]  # id to bytes
_PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass
class Call:
    """One call of a module.

    steps: in order, the calls inside it and the storages that its own operators saved.
    saved: everything saved inside it, at any depth.
    working: the largest input plus output of a call inside it, which both passes need for a while.
    weights: the bytes of the trained parameters that it is the first to use.
    repeatable: it can be run again from its arguments.
    separable: nothing was seen that ties one sample's result to the others.
    batched: all its inputs and outputs have one row a sample.
    """

    name: str
    inputs: Storages = field(default_factory=dict)
    outputs: Storages = field(default_factory=dict)
    steps: list[Call | Storages] = field(default_factory=list)
    saved: Storages = field(default_factory=dict)
    working: int = 0
    weights: int = 0
    repeatable: bool = False
    separable: bool = True
    batched: bool = False

    @property
    def children(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    @property
    def batch(self) -> Storages:
        """Of the root: what the model is called with."""
        return {key: size for call in self.children for key, size in call.inputs.items()}

    @property
    def saved_batch(self) -> int:
        """Of the root: the saved bytes that can't be offloaded, since the caller holds them."""
        return sum(size for key, size in self.batch.items() if key in self.saved)

    @property
    def interior(self) -> int:
        """The bytes that recomputing it would free."""
        return sum(size for key, size in self.saved.items() if key not in self.inputs)


class Profiler:
    def __init__(self, model: nn.Module, batch_size: int) -> None:
        self.root = Call('')
        self._model = model
        self._device = device_of(model)
        self._batch_size = batch_size
        self._stack = [self.root]
        self._alive: dict[int, StorageWeakRef] = {}  # so that ids are not used again
        self._used: set[int] = set()
        self._weights = storages_of([*model.parameters(), *model.buffers()])

    def recording(self) -> ContextManager[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _refuse_to_unpack)
        return entered([wrapped_forwards(eager_modules(self._model), self._call), hooks])

    def _pack(self, tensor: Tensor) -> None:
        saved = self._storages([tensor])
        self._stack[-1].steps.append(saved)
        self._stack[-1].saved.update(saved)

    def _call(
        self, name: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        parent, call = self._stack[-1], Call(name, self._storages(tensors_in((args, kwargs))))
        arguments, state = _fingerprint((args, kwargs)), self._state(module)
        parent.steps.append(call)
        self._stack.append(call)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._stack.pop()
            parent.saved.update(call.saved)

        call.outputs = self._storages(tensors_in(output))
        if not call.children:
            call.working = sum({**call.inputs, **call.outputs}.values())
        call.repeatable = arguments == _fingerprint((args, kwargs)) and _is_plain((args, kwargs))
        call.separable &= state == self._state(module) and not _uses_batch_statistics(module)
        edges = tensors_in((args, kwargs, output))
        call.batched = _is_plain(output) and bool(call.inputs) and bool(call.outputs)
        call.batched &= all(edge.shape[:1] == (self._batch_size,) for edge in edges)
        # A hook inside a chunked block would see a part of the batch at a time.
        parent.separable &= call.separable and not torch_private.has_hooks(module)
        own = [one for one in module.parameters(recurse=False) if one.requires_grad]
        call.weights += bytes_of([one for one in own if id(one) not in self._used])
        self._used.update(map(id, own))
        parent.weights += call.weights
        parent.working = max(parent.working, call.working)
        return output

    def _storages(self, tensors: list[Tensor]) -> Storages:
        found = {}
        for key, storage in storages_of(filterfalse(torch_private.is_weight, tensors)).items():
            if key not in self._weights:
                self._alive.setdefault(key, StorageWeakRef(storage))
                found[key] = storage.nbytes()
        return found

    def _state(self, module: nn.Module) -> Any:
        """Differs after a call that drew random numbers or left something in its module."""
        attributes = [
            (name, id(value), len(value) if isinstance(value, (list, dict)) else 0)
            for name, value in vars(module).items()
        ]
        buffers = _fingerprint(torch_private.buffers_of(module))
        return attributes, buffers, RandomState(self._device).fingerprint()


def _fingerprint(tree: Any) -> list[tuple[int, int]]:
    return [(id(tensor), torch_private.version(tensor)) for tensor in tensors_in(tree)]


def _is_plain(tree: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for leaf in leaves(tree))


def _uses_batch_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, torch_private.BatchNorm)
    return is_norm and (module.training or module.running_mean is None)


def _refuse_to_unpack(_: None) -> NoReturn:
    raise RuntimeError('A profiled forward pass has no backward.')
