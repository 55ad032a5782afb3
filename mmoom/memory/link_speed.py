"""Measure the link between a GPU and the host."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mmoom.memory.host_copies import copy_to_host

_MOST_ON_DEVICE = 2**27  # bytes. More than a GPU's L2 cache holds.
_MOST_ON_HOST = 2**23  # torch never returns pinned memory
_FEWEST = 2**16  # bytes. With less, only the launches would be timed.
_ROUNDS = 3


class Speeds(NamedTuple):
    """Bytes a second: of a copy to the host and back, and of a copy within the device."""

    round_trip: float
    on_device: float


def measure_speeds(device: torch.device, room: float) -> Speeds | None:
    """It takes a few milliseconds, one host sync and at most `room` bytes. None if it can't."""
    half = int(min(room, _MOST_ON_DEVICE)) // 2
    if device.type != 'cuda' or half < _FEWEST:
        return None
    try:
        rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(_ROUNDS)]
        source, target = torch.empty(2, half, dtype=torch.uint8, device=device)
    except RuntimeError:  # it has no events, or no room
        return None
    stream, sample = torch.cuda.current_stream(device), source[:_MOST_ON_HOST]
    on_host = copy_to_host(sample)
    # The link is slow, so the launches get ahead of the device, and their own time isn't counted.
    for start, middle, end in rounds:
        start.record(stream)
        on_host.copy_(sample, non_blocking=True)
        sample.copy_(on_host, non_blocking=True)
        middle.record(stream)
        target.copy_(source)
        end.record(stream)
    stream.synchronize()
    over_link = min(start.elapsed_time(middle) for start, middle, _ in rounds) / 1e3
    within = min(middle.elapsed_time(end) for _, middle, end in rounds) / 1e3
    return Speeds(sample.numel() / over_link, half / within) if over_link and within else None
