"""Collect reference cycles, and say what they were made of."""

from __future__ import annotations

import gc
from collections import Counter
from typing import Any

import numpy as np
import torch

from mmoom.leaks.references import is_a

_MAX_INSPECTED = 50_000


def collect_garbage() -> str | None:
    """Run the collector. Return the type of the garbage that most often held a tensor or array."""
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return _commonest_owner(gc.garbage[kept : kept + _MAX_INSPECTED])
    finally:
        gc.set_debug(flags)
        if not flags & gc.DEBUG_SAVEALL:
            del gc.garbage[kept:]
            gc.collect()


def _commonest_owner(garbage: list[Any]) -> str | None:
    holding = {
        id(value)
        for value in garbage
        if any(is_a(member, (torch.Tensor, np.ndarray)) for member in gc.get_referents(value))
    }
    # An instance holds its tensors through its __dict__, and its class is the name worth giving.
    owners = Counter(
        type(value)
        for value in garbage
        if id(value) in holding or any(id(member) in holding for member in gc.get_referents(value))
    )
    ranked = sorted(owners, key=lambda kind: (kind.__module__ == 'builtins', -owners[kind]))
    return ranked[0].__name__ if ranked else None
