"""MMEngine hooks that carry training through NaN batches, out-of-memory errors and leaks."""

from mmoom.errors import TrainingStopped
from mmoom.hooks.memory_leak import MemoryLeakHook
from mmoom.version import __version__

__all__ = ['MemoryLeakHook', 'TrainingStopped', '__version__']
