"""Activation checkpointing: drop what a block saves, and run the block again in backward.

torch.utils.checkpoint would update BatchNorm's statistics twice, draw other NumPy and Python
random numbers, and on torch 1.13 not notice an input that was changed in place.
"""

from __future__ import annotations

import weakref
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterator, Mapping

import torch
from torch import Tensor, nn

from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.oom.plan import Plan
from mmoom.oom.rescues.chunks import is_separable, run_in_chunks
from mmoom.oom.rescues.offload import Offloader, Saved
from mmoom.oom.rescues.output_check import OutputSummary
from mmoom.rollback.forward_state import Attributes, RandomState
from mmoom.utils.autograd import refuses_saved_tensor_hooks
from mmoom.utils.models import autocast_dtype, device_of
from mmoom.utils.patching import entered, patched, wrapped_forwards
from mmoom.utils.tensors import is_small
from mmoom.utils.torch_private import BUFFERS, BatchNorm
from mmoom.utils.trees import map_tensors, tensors_in


class UnfitBlock(Exception):
    """A block can't be recomputed, or chunked, with the same result."""

    def __init__(self, name: str, reason: str, only_chunked: bool = False) -> None:
        super().__init__(f'{name} {reason}')
        self.name = name
        self.only_chunked = only_chunked


class Recomputer:
    def __init__(self, model: nn.Module, save: Callable[[Tensor], Saved] = Saved) -> None:
        """`save` keeps a block's inputs, which may be offloaded."""
        self.model, self.save = model, save
        self.device = device_of(model)
        self._separable: set[str] = set()
        self._frames: weakref.WeakSet[_Frame] = weakref.WeakSet()
        self._blocks: Mapping[str, int] = {}
        self.read_state: Callable[[], Any] = tuple
        self.second_runs: list[tuple[str, Tensor]] = []  # each block, and whether it differed

    @contextmanager
    def applied(
        self, blocks: Mapping[str, int], read_state: Callable[[], Any] = tuple
    ) -> Iterator[None]:
        """Keep this entered until backward is over. No second run may change `read_state()`."""
        self._blocks, self.read_state = blocks, read_state
        modules = {name: self.model.get_submodule(name) for name in blocks}
        try:
            with wrapped_forwards(modules, self._call):
                yield
        finally:
            self.second_runs.clear()
            self.read_state = tuple
            for frame in self._frames:  # those of a graph that failed, or that user code keeps
                frame.release()

    def _call(
        self, name: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if name not in self._blocks:
            return forward(*args, **kwargs)
        chunks = self._blocks[name]

        def run(*args: Any, **kwargs: Any) -> Any:
            with patched(self, '_blocks', {}):  # a shared module may be a block inside a block
                return forward(*args, **kwargs)

        def run_and_forget(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return run(*args, **kwargs)
            frame = _Frame(self, name, run, (args, kwargs))
            self._frames.add(frame)
            try:
                with torch.autograd.graph.saved_tensors_hooks(frame.pack, frame.unpack):
                    output = run(*args, **kwargs)
            except RuntimeError as error:
                if refuses_saved_tensor_hooks(error):
                    raise UnfitBlock(name, 'uses torch.func') from error
                raise
            frame.first_output = OutputSummary(output, self.device)
            return output

        rows = {tensor.shape[:1] for tensor in tensors_in((args, kwargs))}
        if chunks == 1 or len(rows) != 1 or max(rows) < (2,):
            return run_and_forget(*args, **kwargs)
        random_state = RandomState(self.device).fingerprint()
        if name not in self._separable:
            state = self.read_state()
            if not is_separable(module, run, args, kwargs) or state != self.read_state():
                raise UnfitBlock(name, 'has state, or depends on the batch', only_chunked=True)
            self._separable.add(name)
        output = run_in_chunks(run_and_forget, args, kwargs, chunks)
        if random_state != RandomState(self.device).fingerprint():
            raise UnfitBlock(name, 'draws random numbers', only_chunked=True)
        return output


class ExactRescues:
    """Applies the exact part of a plan: offloading and recomputing."""

    def __init__(self, model: nn.Module) -> None:
        self.offloader = Offloader(model)
        self.recomputer = Recomputer(model, self.offloader.save)

    def applied(self, plan: Plan, *read_state: Callable[[], Any]) -> ContextManager[None]:
        """`read_state` is as for `Recomputer.applied`."""
        contexts = [] if plan.on_device is None else [self.offloader.applied(plan.on_device)]
        if plan.recompute:
            contexts.append(self.recomputer.applied(plan.recompute, *read_state))
        return entered(contexts)


class _Slot:
    """Takes one saved tensor's place in the graph, and is freed when backward has used it."""

    tensor: Tensor | None = None


class _Frame:
    """One call of a block, with all that is needed to run it again as it was."""

    def __init__(self, owner: Recomputer, name: str, forward: Any, arguments: Any) -> None:
        self.first_output: OutputSummary | None = None
        self._owner, self._name, self._forward = owner, name, forward
        self._inputs: dict[int, tuple[Saved, bool]] = {}
        self._arguments = map_tensors(self._keep, arguments)
        self._surroundings: list[Any] = [
            Attributes(owner.model.get_submodule(name).modules(), _copy_buffers).revisited(),
            RandomState(owner.device).revisited(),
            torch.enable_grad(),
            *_current_autocast(owner.device),
        ]
        self._slots: list[weakref.ref[_Slot]] = []
        self._layouts: list[tuple[torch.Size, torch.dtype]] = []

    def pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot()
        self._slots.append(weakref.ref(slot))
        self._layouts.append((tensor.shape, tensor.dtype))
        return slot

    def unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._run_again()
        assert slot.tensor is not None
        return slot.tensor

    def release(self) -> None:
        self._arguments, self._surroundings, self._inputs = None, [], {}
        for slot in filter(None, (reference() for reference in self._slots)):
            slot.tensor = None

    def _keep(self, tensor: Tensor) -> Tensor:
        saved = self._owner.save(tensor)
        self._inputs[id(saved.alias)] = saved, tensor.requires_grad
        return saved.alias

    def _load(self, alias: Tensor) -> Tensor:
        saved, requires_grad = self._inputs.pop(id(alias))
        return saved.load().requires_grad_() if requires_grad else saved.load()

    def _run_again(self) -> None:
        if self._arguments is None:
            raise RuntimeError(f'The step that ran {self._name} is over, and its graph freed.')
        if any(saved.was_changed for saved, _ in self._inputs.values()):
            raise UnfitBlock(self._name, 'has an input that is changed in place')
        (args, kwargs), self._arguments = map_tensors(self._load, self._arguments), None
        saved: list[Tensor] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.detach() if tensor.requires_grad else tensor),
            torch.as_tensor,  # never called, since that graph is thrown away
        )
        try:
            state = self._owner.read_state()
            with entered([*self._surroundings, hooks]):
                output = OutputSummary(self._forward(*args, **kwargs), self._owner.device)
            if self.first_output is None:
                raise RuntimeError('it runs backward inside its own forward')
            differs = output.differs_from(self.first_output)
            if state != self._owner.read_state():
                differs.fill_(True)
            self._owner.second_runs.append((self._name, differs))
            if [(tensor.shape, tensor.dtype) for tensor in saved] != self._layouts:
                raise RuntimeError('it saved other tensors')
            for reference, tensor in zip(self._slots, saved):
                if (slot := reference()) is not None:
                    slot.tensor = tensor
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise UnfitBlock(self._name, f'ran differently the second time: {error}') from error
        finally:
            saved.clear()  # a forward hook may keep the second graph, and with it this list
            self._surroundings, self.first_output = [], None


def _copy_buffers(module: nn.Module, attributes: dict[str, Any]) -> None:
    """The second run updates copies, so that running statistics move once."""
    if isinstance(module, BatchNorm) and not module.training:
        return
    names = [name for name, _ in module.named_buffers(recurse=False)]
    table = attributes  # TorchScript has no table of its own for them
    if BUFFERS in attributes:
        table = attributes[BUFFERS] = dict(attributes[BUFFERS])
    for name in names:
        if module.training or is_small(table[name]):  # the others are constants, as a rule
            table[name] = table[name].clone()


def _current_autocast(device: torch.device) -> list[torch.autocast]:
    """Backward runs outside the autocast region of forward, and maybe in another thread."""
    dtype = autocast_dtype(device)
    if dtype is None and device.type not in ('cpu', 'cuda'):
        return []  # autocast may not know the device
    return [torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)]
