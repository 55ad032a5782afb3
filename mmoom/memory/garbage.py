"""Collect reference cycles, and say what they were made of."""

from __future__ import annotations

import gc
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mmoom.utils.tensors import bytes_of

_MAX_INSPECTED = 50_000


class Garbage(NamedTuple):
    tensor_bytes: int
    owner: str | None  # the type that most often held a tensor or an array


def collect_garbage() -> Garbage:
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return _describe(gc.garbage[kept:])
    finally:
        gc.set_debug(flags)
        if not flags & gc.DEBUG_SAVEALL and len(gc.garbage) > kept:
            del gc.garbage[kept:]
            gc.collect()


def _describe(garbage: list[Any]) -> Garbage:
    # Not isinstance, which would run the `__class__` property of a proxy.
    size = bytes_of([item for item in garbage if issubclass(type(item), Tensor)])
    inspected = [(value, gc.get_referents(value)) for value in garbage[:_MAX_INSPECTED]]
    holding = {
        id(value)
        for value, members in inspected
        if any(issubclass(type(member), (Tensor, np.ndarray)) for member in members)
    }
    # An instance holds its tensors through its __dict__, but its class is the useful name.
    owners = Counter(
        type(value)
        for value, members in inspected
        if id(value) in holding or any(id(member) in holding for member in members)
    )
    ranked = sorted(owners, key=lambda kind: (kind.__module__ == 'builtins', -owners[kind]))
    return Garbage(size, ranked[0].__name__ if ranked else None)
