"""The functions of `torch.cuda`, answered from the simulated device."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from tests.support.simulated_cuda import streams
from tests.support.simulated_cuda.state import memory, state
from tests.support.simulated_cuda.storage import uses_of

_NAME = 'simulated CUDA device'


def _memory_stats(device: Any = None) -> dict[str, Any]:
    """torch's `memory_allocated` and its like all read this."""
    memory.settle()
    return dict(
        allocated_bytes=dict(all=dict(current=memory.allocated, peak=memory.peak_allocated)),
        reserved_bytes=dict(all=dict(current=memory.reserved, peak=memory.peak_reserved)),
        num_alloc_retries=memory.flushes,
        num_ooms=memory.failures,
    )


def _manual_seed(seed: int) -> None:
    state.rng = torch.Generator().manual_seed(int(seed)).get_state()


def _set_fraction(fraction: float, device: Any = None) -> None:
    assert isinstance(fraction, float) and 0 <= fraction <= 1
    memory.fraction = fraction


def _empty_cache() -> None:
    state.require_working()
    memory.empty_cache()


def _properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(
        total_memory=memory.total, name=_NAME, major=9, minor=0, multi_processor_count=1
    )


def _synchronize(device: Any = None) -> None:
    state.require_working()
    streams.synchronize()


def _record_stream(tensor: torch.Tensor, stream: streams.Stream) -> None:
    if (uses := uses_of(tensor)) is not None:
        uses.recorded.append(stream)


_FUNCTIONS = dict(
    Stream=streams.Stream,
    Event=streams.Event,
    stream=streams.on_stream,
    current_stream=streams.current_stream,
    default_stream=lambda device=None: streams.DEFAULT,
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_bf16_supported=lambda *_, **__: True,
    is_current_stream_capturing=lambda: False,
    _is_in_bad_fork=lambda: False,
    _lazy_init=lambda: None,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    _exchange_device=lambda index: 0,
    _maybe_exchange_device=lambda index: 0,
    get_device_properties=_properties,
    get_device_name=lambda device=None: _NAME,
    get_device_capability=lambda device=None: (9, 0),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    manual_seed=_manual_seed,
    manual_seed_all=_manual_seed,
    get_rng_state=lambda device=None: state.rng.clone(),
    set_rng_state=lambda new, device=None: setattr(state, 'rng', new.clone()),
    synchronize=_synchronize,
    set_sync_debug_mode=lambda mode: setattr(state, 'warns_of_syncs', mode in ('warn', 1)),
    empty_cache=_empty_cache,
    memory_stats_as_nested_dict=_memory_stats,
    reset_peak_memory_stats=lambda device=None: memory.reset_peaks(),
    mem_get_info=lambda device=None: (memory.driver_free(), memory.total),
    set_per_process_memory_fraction=_set_fraction,
    get_per_process_memory_fraction=lambda device=None: memory.fraction,
)


def install() -> None:
    for name, function in _FUNCTIONS.items():
        setattr(torch.cuda, name, function)
        # torch.cuda takes these from its submodules, and libraries call them there too.
        for module in (torch.cuda.memory, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, function)
    torch.Tensor.record_stream = _record_stream
