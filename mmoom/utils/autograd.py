"""Walk and free autograd graphs, and find those that an exception keeps alive."""

from __future__ import annotations

import traceback
from types import FrameType
from typing import Any, Container, Iterable, Iterator, NoReturn

import torch
from torch import Tensor

from mmoom.utils.torch_private import saved_slots
from mmoom.utils.trees import leaves

# torch 2.13 recursively frees nodes that Python has accessed. A chain of 45,000 makes it crash.
SAFE_DEPTH = 20_000


def nodes_behind(tensors: Iterable[Tensor], known: Container[Any] = ()) -> list[Any]:
    """The nodes that backward would visit from these tensors, stopping at `known` ones."""
    layer = [tensor.grad_fn for tensor in tensors]
    found: dict[Any, None] = {}
    for _ in range(SAFE_DEPTH):
        new = {node: None for node in layer if not (node is None or node in found or node in known)}
        if not new:
            break
        found.update(new)
        layer = [parent for node in new for parent, _ in node.next_functions]
    return list(found)


def leaves_behind(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those that get a gradient when these tensors do."""
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    behind = [node.variable for node in nodes_behind(tensors) if hasattr(node, 'variable')]
    return [*(tensor for tensor in tensors if tensor.is_leaf), *behind]


def release_saved_tensors(tensors: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> None:
    """Free what the graph saved since `inputs`, even if other code keeps a tensor of it.

    Each slot that is freed already raises an error, which takes a millisecond up to torch 2.1. So
    it leaves out the nodes that lie between two that backward has run.
    """
    nodes = nodes_behind(tensors, set(nodes_behind(inputs)))
    parents = {node: [parent for parent, _ in node.next_functions] for node in nodes}
    behind_a_run: set[Any] = set()
    for node in nodes:
        if node in behind_a_run or _release(node):
            behind_a_run.update(parents[node])
    have_run: set[Any] = set()
    for node in reversed(nodes):
        if node in behind_a_run and (not have_run.isdisjoint(parents[node]) or _release(node)):
            have_run.add(node)


def _release(node: Any) -> bool:
    """Return whether backward has done so already."""
    for slot in saved_slots(node):
        try:
            slot.register_hooks(lambda tensor: None, _refuse_to_unpack)
        except RuntimeError as error:
            if 'None' not in str(error):  # it isn't merely empty, so its node's others are alike
                return 'freed' in str(error)
    return False


def flush_failed_backward(device: torch.device) -> None:
    """Free the gradients that a failed backward leaves queued until the next backward.

    Each device has its own queue. A backward on an empty tensor works even when memory is full.
    """
    for place in {torch.device('cpu'), device}:
        empty = torch.empty(0, device=place, requires_grad=True)
        empty.backward(empty.detach())


def refuses_saved_tensor_hooks(error: BaseException) -> bool:
    """`torch.func.grad` and its like can't run while a block is recomputed or offloaded."""
    return isinstance(error, RuntimeError) and 'support saved tensor hooks' in str(error)


def frames_of(error: BaseException) -> list[FrameType]:
    """Outermost first. Reading the catching frame's variables would put the error in a cycle."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]


def locals_of(error: BaseException, frames: int | None = None) -> Iterator[Any]:
    """The local values of the traceback's frames, innermost first, without the catching frame."""
    for frame in frames_of(error)[::-1][:frames]:
        for value in list(frame.f_locals.values()):
            try:
                yield from leaves(value)
            except RecursionError:  # a container that holds itself
                continue


def _refuse_to_unpack(_: None) -> NoReturn:
    raise RuntimeError('This graph belongs to a step that mmoom rolled back.')
