"""What one rank's model holds that a checkpoint of rank 0's weights lacks."""

from __future__ import annotations

import zlib
from contextlib import closing
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmoom.distributed import separate
from mmoom.distributed.ddp import is_ddp
from mmoom.distributed.peers import Peers
from mmoom.distributed.reducer import Reducer
from mmoom.resume.private import persistent_buffers
from mmoom.utils.tensors import bits, is_strided
from mmoom.utils.text import listed


class RankState:
    """`modules` has the model, outside its wrapper, and its averages, each by a name."""

    def __init__(self, wrapped: nn.Module, modules: Mapping[str, nn.Module], peers: Peers) -> None:
        self._ddp: Any = wrapped if is_ddp(wrapped) else None
        self._parts = separate.ddps_in(wrapped) if separate.is_separate(wrapped) else {}
        self._modules, self._model, self._peers = modules, modules['model'], peers
        self._was_trainable = self._trainable()
        self._bucket_order: list[int] | None = None

    def checksums(self) -> dict[str, int]:
        """Of the tensors that may differ between the ranks."""
        if self._peers.size == 1:
            return {}
        ddp, tensors = self._ddp, dict(self._buffers())
        # With accumulation, torch 2.1 doesn't average what only a window's first steps have used.
        if ddp is None or ddp.find_unused_parameters or ddp.parameters_to_ignore:
            tensors.update(self._model.named_parameters())
        return {name: _checksum(one) for name, one in tensors.items() if is_strided(one)}

    def note_bucket_order(self) -> None:
        """All ranks call it, between two steps and after an update. Two add alike in any order."""
        ddp = self._ddp
        is_fixed = ddp is None or ddp.find_unused_parameters or ddp.static_graph
        if self._bucket_order is None and self._peers.size > 2 and ddp and not is_fixed:
            with closing(Reducer(ddp)) as reducer:
                self._bucket_order = reducer.bucket_order()

    def state(self, own_checksums: Mapping[str, int], first: Mapping[str, int]) -> dict[str, Any]:
        """`first` has rank 0's `checksums`. Its tensors are in the checkpoint anyway."""
        differing = {name for name in own_checksums if own_checksums[name] != first.get(name)}
        gradients = {n: p.grad for n, p in self._model.named_parameters() if p.grad is not None}
        trainable = self._trainable().items()
        return dict(
            buffers={name: one.cpu() for name, one in self._buffers() if name in differing},
            # Old torch keeps zeros between updates, which weight decay treats unlike no gradient.
            gradients={n: None if _is_zero(g) else g.detach().cpu() for n, g in gradients.items()},
            trainable={
                name: now for name, now in trainable if now != self._was_trainable.get(name)
            },
            own_weights=sorted(differing & self._was_trainable.keys()),
            bucket_order=self._bucket_order,
            syncs_buffers=self._ddp is None or self._ddp.require_forward_param_sync,
            ddp_parts={name: separate.state_of(part) for name, part in self._parts.items()},
        )

    def restore(self, state: Mapping[str, Any], accumulates: bool) -> list[str]:
        """All ranks call it together. Return what differs."""
        parameters, ddp = dict(self._model.named_parameters()), self._ddp
        if ddp is not None and state['bucket_order'] is not None:
            self._take_up_buckets(ddp, state['bucket_order'])
        for name, buffer in self._buffers():
            if name in state['buffers']:
                buffer.detach().copy_(state['buffers'][name])
        for name in parameters.keys() & state['trainable'].keys():
            parameters[name].requires_grad_(state['trainable'][name])
        for name in parameters.keys() & state['gradients'].keys():
            parameter, gradient = parameters[name], state['gradients'][name]
            if gradient is not None and gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device)
            else:
                parameter.grad = torch.zeros_like(parameter)
                if gradient is not None:
                    parameter.grad.copy_(gradient)
        differences = []
        if names := state['own_weights']:
            differences.append(f"the ranks had different {listed(names, 3)}, and now have rank 0's")
        stored = state.get('ddp_parts', {})
        whole = [separate.load_state(one, stored.get(n, {})) for n, one in self._parts.items()]
        if accumulates and not all(whole):
            differences.append("a part's DDP may have averaged a window's first batch on its own")
        if self._parts and self._peers.size > 2:
            differences.append("each part's DDP adds the first step's gradients in another order")
        if ddp is None:
            return differences
        ddp.require_forward_param_sync = state['syncs_buffers']
        if ddp.find_unused_parameters and not ddp.static_graph and has_gradients(state):
            with closing(Reducer(ddp)) as reducer:
                reducer.mark_kept_as_used()
        if ddp.static_graph and self._peers.size > 2:
            differences.append("a static graph's first steps add the gradients in another order")
        return differences

    def _take_up_buckets(self, ddp: DistributedDataParallel, order: list[int]) -> None:
        trained = [one for one in self._model.parameters() if one.requires_grad]
        if len(order) == len(trained) and not (ddp.find_unused_parameters or ddp.static_graph):
            with closing(Reducer(ddp)) as reducer:
                reducer.learn_bucket_order(order)
            self._bucket_order = order
            for parameter in trained:
                parameter.grad = None

    def _trainable(self) -> dict[str, bool]:
        return {name: one.requires_grad for name, one in self._model.named_parameters()}

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for root, model in self._modules.items():
            for path, module in model.named_modules(prefix=root):
                for name in persistent_buffers(module):
                    if (buffer := getattr(module, name)) is not None:
                        yield f'{path}.{name}', buffer


def has_gradients(state: Mapping[str, Any]) -> bool:
    return any(gradient is not None for gradient in state['gradients'].values())


def _is_zero(gradient: Tensor) -> bool:
    return not gradient.is_sparse and not gradient.any()


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(bits(tensor.detach().cpu()).contiguous().numpy().data)
