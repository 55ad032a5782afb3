"""Work out what used a device's memory, from the numbers in an out-of-memory message."""

from __future__ import annotations

from mmoom.diagnose.allocator import Reading
from mmoom.diagnose.findings import Finding
from mmoom.diagnose.remedies import (
    DEFRAGMENT,
    FREE_THE_DEVICE,
    RAISE_THE_CAP,
    SHRINK_THE_TENSOR,
    SMALLER_STEP,
    USE_LESS,
)
from mmoom.utils.units import format_bytes as size

_GIB = 2**30
# A CUDA context with its kernels and NCCL's buffers can take this much outside the allocator.
_LARGEST_CONTEXT = 2 * _GIB
_LARGER_THAN_ANY_DEVICE = 1024 * _GIB


def judge(reading: Reading) -> list[Finding]:
    """The causes that the numbers support. The one that explains the most memory comes first."""
    request = reading.request or 0
    if request > (reading.total or _LARGER_THAN_ANY_DEVICE):
        limit = f'all of {reading.device} ({size(reading.total)})' if reading.total else 'any GPU'
        reason = f'One request of {size(request)} is larger than {limit}.'
        return [Finding('single-allocation', reason, SHRINK_THE_TENSOR, certain=True)]
    if reading.device == 'CPU':
        return [_memory_limit(reading)]
    if not reading.total or reading.allocated is None:
        # A truncated message may still include the list of processes.
        if reading.total and reading.own is not None:
            for _, finding in _Device(reading, request, reading.total, 0).other_processes():
                return [finding]
            if reading.own > 0.7 * reading.total:
                reason = (
                    f'This process holds {size(reading.own)} of the {size(reading.total)} on '
                    f'{reading.device}, and {size(request)} more was requested. The message stops '
                    'before it says how much of that is in tensors.'
                )
                return [Finding('batch-too-large', reason, USE_LESS)]
        reason = (
            f'a request for {size(request)} was refused on {reading.device}, but the message '
            'stops before its figures.'
        )
        advice = 'Pass the whole message. Where torch 2.3 cuts it off at "GPU", run nvidia-smi.'
        return [Finding(None, reason, (advice,))]
    return _Device(reading, request, reading.total, reading.allocated).findings()


def _memory_limit(reading: Reading) -> Finding:
    reason = 'The memory_limit that was set for the CPU refused the request.'
    if reading.request is not None and reading.allocated is not None and reading.allowed:
        reason = (
            f'{size(reading.allocated)} of tensors + {size(reading.request)} requested is more '
            f'than the {size(reading.allowed)} that memory_limit allows on the CPU.'
        )
    return Finding('process-cap', reason, ('Raise or remove memory_limit.', SMALLER_STEP), True)


class _Device:
    def __init__(self, reading: Reading, request: int, total: int, allocated: int) -> None:
        self.reading, self.request, self.total, self.allocated = reading, request, total, allocated
        self.reserved = max(allocated, reading.reserved or 0)
        # In a container, this process is listed under the host's pid like any other.
        # The margin is for numbers that were rounded to two decimals.
        large_enough = [use for _, use in reading.processes if use >= 0.99 * self.reserved]
        self.own = min(large_enough, default=None) if reading.own is None else reading.own

    def findings(self) -> list[Finding]:
        cap, free = self._cap(), self.reading.free
        if free is not None and cap and free >= self.request:
            # The device had enough free memory, so its other users don't matter.
            return [cap, *(finding for _, finding in self._fragmentation(self.reserved))]
        if free is not None and not cap and free > self.request + 0.05 * self.total:
            return [self._enough_was_free(free)]

        sized_findings = [
            *self._single_allocation(),
            *self.other_processes(),
            *self._own_libraries(),
            *self._fragmentation(self.total),
        ]
        # If there is another cause, report tensors only if they alone nearly fill the device.
        crowded = self.allocated + self.request > 0.85 * self.total
        if not sized_findings or (crowded and self.allocated > 0.4 * self.total):
            sized_findings.append((self.allocated, self._tensors()))
        sized_findings.sort(key=lambda pair: -pair[0])
        return [*([cap] if cap else []), *(finding for _, finding in sized_findings)]

    def _share(self, amount: int) -> str:
        whole = f'the {size(self.total)} on {self.reading.device}'
        return f'{size(amount)} of {whole} ({amount / self.total:.0%})'

    def _cap(self) -> Finding | None:
        allowed = self.reading.allowed
        if allowed is None or allowed >= self.total or self.reserved + self.request <= allowed:
            return None
        reason = (
            f'{size(self.reserved)} reserved + {size(self.request)} requested is more than this '
            f'process is allowed: {self._share(allowed)}.'
        )
        return Finding('process-cap', reason, RAISE_THE_CAP, certain=True)

    def _enough_was_free(self, free: int) -> Finding:
        reason = (
            f'{self.reading.device} reports {size(free)} free, which would cover the '
            f'{size(self.request)} requested.'
        )
        advice = (
            'Watch nvidia-smi during the run: another process may have held the memory briefly.',
            'On Windows and WSL, GPU memory also needs host memory behind it: close programs or '
            'enlarge the page file.',
        )
        return Finding(None, reason, advice)

    def _single_allocation(self) -> list[tuple[int, Finding]]:
        if self.request < 0.5 * self.total:
            return []
        reason = (
            f'One request is for {self._share(self.request)}, with {size(self.allocated)} of '
            'tensors already there.'
        )
        return [(self.request, Finding('single-allocation', reason, SHRINK_THE_TENSOR, True))]

    def other_processes(self) -> list[tuple[int, Finding]]:
        free, own = self.reading.free, self.own
        if free is None:
            return []
        ours = self.reserved if own is None else own
        others = self.total - free - ours
        # If this process's total is unknown, `others` includes its CUDA context.
        floor = min(_LARGEST_CONTEXT, self.total // 2) if own is None else _GIB // 2
        would_have_fitted = others + free >= self.request
        if others < max(floor, (0.1 if would_have_fitted else 0.25) * self.total):
            return []
        holder = "is held outside PyTorch's allocator" if own is None else 'belongs to others'
        reason = (
            f'On {self.reading.device}, {size(self.total)} - {size(free)} free - {size(ours)} '
            f'for this process = {size(others)} {holder}.'
        )
        listed = [(use, pid) for pid, use in self.reading.processes]
        if self.reading.own is None and own is not None:
            listed.remove(next(entry for entry in listed if entry[0] == own))
        if listed:
            use, pid = max(listed)
            reason += f' Process {pid} has {size(use)}.'
        return [(others, Finding('other-process', reason, FREE_THE_DEVICE, own is not None))]

    def _own_libraries(self) -> list[tuple[int, Finding]]:
        extra = (self.own or 0) - self.reserved
        if extra < max(_LARGEST_CONTEXT, 0.25 * self.total):
            return []
        reason = (
            f"this process holds {self._share(extra)} outside PyTorch's allocator, and the "
            "message doesn't say in what."
        )
        advice = (
            'Look for another GPU library in the process (TensorFlow, JAX, ONNX Runtime, DALI, '
            'CuPy), and limit it or keep it on the CPU.'
        )
        if self.reading.device == 'MPS':
            advice = 'Metal keeps memory for each new shape: pad inputs to a few fixed sizes.'
        return [(extra, Finding(None, reason, (advice,)))]

    def _fragmentation(self, room: int) -> list[tuple[int, Finding]]:
        spare = self.reserved - self.allocated
        # A full device always has some unused cache, and no setting can recover it.
        if spare < max(self.request, 0.05 * room):
            return []
        reason = (
            f'On {self.reading.device}, {size(self.reserved)} reserved - {size(self.allocated)} '
            f'in use = {size(spare)} is spare, but in pieces too small for {size(self.request)}.'
        )
        return [(spare, Finding('fragmentation', reason, DEFRAGMENT, certain=True))]

    def _tensors(self) -> Finding:
        reason = f'Live tensors take {self._share(self.allocated)}'
        reason += f', and {size(self.request)} more was requested.' if self.request else '.'
        if self.allocated > self.total:
            reason += ' The driver had already spilled some into host memory.'
        if self.reading.free is None and self.allocated + self.request < 0.5 * self.total:
            return Finding(None, f"{reason} The message doesn't say what is free.", FREE_THE_DEVICE)
        return Finding('batch-too-large', reason, USE_LESS, self.allocated > 0.7 * self.total)
