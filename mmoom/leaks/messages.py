"""A finding about memory growth, and the message that describes it."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmoom.leaks.holders import Holder
from mmoom.memory.host_limits import Room
from mmoom.utils.units import format_bytes

_LEAK_ADVICE = {
    'holder': 'Clear it, or give it a bound.',
    'graph': 'It keeps autograd graphs alive: store `.detach()` or `.item()` instead.',
    'garbage': 'They were collected, and will be from now on. Break the cycle, or use a weakref.',
    'workers': (
        'Look for a cache in the dataset or a transform. A run with num_workers=0 may name it.'
    ),
    'copies': (
        'Each copies the Python objects that it reads. Set serialize_data=True in the dataset, '
        'or keep the records in NumPy arrays.'
    ),
    'unknown': 'No attribute that the search reached holds it: suspect native code or a local.',
}
_CUDNN_ADVICE = (
    ' If inputs have many sizes, it may be cuDNN, which keeps up to about 2 GiB of plans. '
    'TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT=1000 lowers that.'
)
# cause: (what grows, advice)
_OTHER_GROWTH = {
    'peak': (
        "A step's peak",
        'It is no leak, as that memory comes back between steps. Inputs or targets may be '
        'getting bigger.',
    ),
    'fragmentation': (
        "The allocator's unused cache",
        'It is fragmentation, not a leak: set PYTORCH_CUDA_ALLOC_CONF to expandable_segments:True '
        '(torch 2.1 or later) or max_split_size_mb:128.',
    ),
    'neighbour': (
        "Memory outside this process's allocator",
        'It is no leak of tensors: look for another process with nvidia-smi.',
    ),
}


@dataclass
class Finding:
    cause: str  # a key of _LEAK_ADVICE or _OTHER_GROWTH
    gauge: str
    place: str  # 'on cuda:0', 'in host memory'
    rate: float  # bytes per iteration
    room: Room
    runs_out_at: int | None = None
    holders: list[Holder] = field(default_factory=list)
    occasions: dict[str, float] = field(default_factory=dict)  # bytes per occasion
    garbage_type: str | None = None
    may_be_cudnn: bool = False

    @property
    def is_leak(self) -> bool:
        return self.cause in _LEAK_ADVICE

    @property
    def holder(self) -> str | None:
        return self.holders[0].path if self.holders else None

    def describe(self, last_iteration: int | None) -> str:
        advice = _LEAK_ADVICE[self.cause] if self.is_leak else _OTHER_GROWTH[self.cause][1]
        if self.cause == 'unknown' and self.may_be_cudnn:
            advice += _CUDNN_ADVICE
        if not self.rate:
            return (
                f'{self._subject()} has jumped {self.place}, and leaves '
                f'{format_bytes(max(0, self.room.free))} to spare. {advice}'
            )
        pace = f'{format_bytes(self.rate)} an iteration'
        if self.occasions:
            each = format_bytes(max(self.occasions.values()))
            pace = f'{each} with each {" or ".join(self.occasions)}'
        text = f'{self._subject()} grows by {pace} {self.place}'
        if self.runs_out_at is not None:
            text += f'; memory runs out near iteration {self.runs_out_at:,}'
            text += f' ({self.room.limit}, {format_bytes(self.room.capacity)})'
            if last_iteration is not None and self.runs_out_at > last_iteration:
                text += ', after this run ends'
        others = [f'`{holder.path}`' for holder in self.holders[1:]]
        if others:
            more = f' and {len(others) - 3} more' if len(others) > 3 else ''
            text += f'. That includes the growth of {", ".join(others[:3])}{more}'
        return f'{text}. {advice}'

    def _subject(self) -> str:
        if not self.is_leak:
            return _OTHER_GROWTH[self.cause][0]
        if self.cause == 'copies':
            size = format_bytes(self.holders[0].grown)
            return f'The copied part of `{self.holder}` (up to {size} a worker)'
        if self.holders:
            kind = self.holders[0].kind
            return f'`{self.holder}` ({"an" if kind[0] in "AEIOUaeio" else "a"} {kind})'
        if self.cause == 'garbage':
            return f'Garbage in reference cycles (of {self.garbage_type} objects)'
        return 'Memory use'
