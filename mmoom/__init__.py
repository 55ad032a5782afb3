"""MMEngine hooks that carry training through NaN batches, out-of-memory errors and leaks."""

from mmoom.errors import TrainingStopped
from mmoom.version import __version__

__all__ = ['TrainingStopped', '__version__']
