"""Read the numbers in the out-of-memory messages of torch's device allocators."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass

from mmoom.diagnose.text import Site, phrase, squeeze, windows

ANCHORS = (phrase('tried to allocate'), phrase('would exceed allowed memory'))

# These patterns read squeezed text: lower case, with no spaces.
_AMOUNT = r'(\d{1,20}(?:[.,]\d{1,6})?)(bytes|[kmgtpe]i?b)'
_BACKEND = re.compile(r'(cuda|hip|xpu|npu|mlu|musa|gcu|cpu)outofmemory\W{0,3}[a-z]{0,30}$')
_DEVICE = re.compile(r'(gpu|npu|mlu|gcu)(\d{1,3})(?:;|has|$)')


@dataclass(frozen=True)
class Reading:
    """A device's memory when an allocation failed, in bytes. None if the message omits it."""

    device: str
    request: int | None = None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None  # live tensors
    reserved: int | None = None  # live tensors and the allocator's cached free blocks
    allowed: int | None = None  # a cap on `reserved`
    own: int | None = None  # all that this process has on the device
    processes: tuple[tuple[int, int], ...] = ()  # (pid, bytes), which may include this process


def reading_in(error: str) -> Reading | None:
    """The figures in one error's text."""
    for window in windows(io.StringIO(error)):
        for match in (match for anchor in ANCHORS for match in window.find(anchor)):
            site = Site(window.text, match.start())
            if reading := read_message(site.before, site.after):
                return reading
    return None


def read_message(before: str, message: str) -> Reading | None:
    """`message` starts at one of the ANCHORS. Returns None if it isn't about a device."""
    before, message = squeeze(before[-400:]).decode(), squeeze(message[:3000]).decode()
    if message.startswith('would'):
        return _read_async(before, message)
    # A truncated message must not be completed with the numbers of the next message.
    message = message[len('triedtoallocate') :].split('triedtoallocate')[0]
    request = _amount('^(?:morethan)?{}', message)
    if before.endswith('you') or request is None:
        return None
    if re.search(r'mpsallocated:[^)]*\)\.$', before):
        return _read_mps(before.rpartition('mpsallocated:')[2], request)

    backend = _BACKEND.search(before)
    if backend and backend[1] == 'cpu':
        in_use = _amount('with{}oftensors', message)
        return Reading('CPU', request, allocated=in_use, allowed=_amount('allows{}', message))
    total = _amount('{}totalcapacity', message) or _amount('totalcapaci?tyof{}', message)
    if not backend and total is None:
        return None

    allocated = _amount('{}(?:alreadyallocated|isallocatedbypytorch)', message)
    reserved = _amount('{}reservedintotal', message)
    # Up to torch 1.3, "cached" is the reserved memory that is not allocated.
    spare = _amount(r'{}(?:cached\)|isreservedbypytorchbutunallocated)', message)
    if allocated is not None and spare is not None:
        reserved = allocated + spare
    device = _DEVICE.search(message[:60])
    return Reading(
        f'{device[1].upper()} {device[2]}' if device else 'the device',
        request,
        total,
        free=_amount('{}(?:is)?free', message),
        allocated=allocated,
        reserved=reserved,
        allowed=_amount('{}allowed', message),
        own=_amount('thisprocesshas{}', message),
        processes=tuple(
            (int(pid), _bytes(number, unit))
            for pid, number, unit in re.findall(rf'process(\d{{1,10}})has{_AMOUNT}', message)
        ),
    )


def _read_async(before: str, message: str) -> Reading:
    """The message of PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync."""
    device = re.search(r'device(\d{1,3})$', before)
    return Reading(
        f'GPU {device[1]}' if device else 'the device',
        request=_amount('requested:{}', message),
        total=_amount('devicelimit:{}', message),
        free=_amount(r'free\(accordingto\w+\):{}', message),
        allocated=_amount('currentlyallocated:{}', message),
        allowed=_amount(r'memoryfraction\):{}', message),
    )


def _read_mps(figures: str, request: int) -> Reading:
    """MPS's "other allocations" belong to this process: made through Metal, but not by torch."""
    allocated, total = _amount('^{}', figures), _amount('maxallowed:{}', figures)
    if allocated is None or total is None:
        return Reading('MPS', request)
    own = allocated + (_amount('otherallocations:{}', figures) or 0)
    return Reading('MPS', request, total, max(0, total - own), allocated, allocated, own=own)


def _amount(template: str, text: str) -> int | None:
    match = re.search(template.format(_AMOUNT), text)
    return _bytes(*match.groups()) if match else None


def _bytes(number: str, unit: str) -> int:
    """Unlike `parse_bytes`, reads GB as GiB: the MPS allocator divides by 1024 and prints GB."""
    return int(float(number.replace(',', '.')) * 1024 ** 'bkmgtpe'.index(unit[0]))
