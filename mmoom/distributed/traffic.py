"""What a model's own collectives carry, and a batch that goes from one rank to the others."""

from __future__ import annotations

import io
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist

from mmoom.distributed import private
from mmoom.distributed.group import GroupPeers
from mmoom.distributed.peers import Peers
from mmoom.utils.patching import patched
from mmoom.utils.torch_private import outside_modes
from mmoom.utils.trees import tensors_in

UNKNOWN_SIZE = -1


@contextmanager
def recorded(peers: Peers, sizes: list[int]) -> Iterator[None]:
    """Add to `sizes` the number of values in each collective that is made meanwhile."""

    def recording(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if group is not getattr(peers, 'group', None):
                sizes.append(sum(tensor.numel() for tensor in tensors_in((args, kwargs))))
            return method(group, *args, **kwargs)

        return call

    with ExitStack() as stack:
        if peers.size > 1:
            for name in private.COLLECTIVES:
                method = recording(getattr(dist.ProcessGroup, name))
                stack.enter_context(patched(dist.ProcessGroup, name, method))
            for operator in private.functional_collectives():
                stack.enter_context(
                    private.preceded_by(lambda: sizes.append(UNKNOWN_SIZE), operator)
                )
        yield


def shared(peers: Peers, source: int, data: Any, device: torch.device) -> Any:
    """Rank `source`'s data, with what was on its device on this one. None if it can't be sent."""
    assert isinstance(peers, GroupPeers)
    message: list[Any] = [None]
    with outside_modes():
        if peers.rank == source and data is not None:
            with suppress(Exception):  # it holds something that pickle refuses
                torch.save(data, file := io.BytesIO())
                message = [(str(device), file.getvalue())]
        dist.broadcast_object_list(message, source, peers.group)
        if message[0] is None:
            return None
        its_device, content = message[0]
        places = {its_device: str(device)}
        return torch.load(io.BytesIO(content), map_location=places, weights_only=False)
