"""Load a run's checkpoints on torch 2.6 or later, whose `torch.load` refuses mmengine's classes.

Safe loading stays on, and is told of the classes in which mmengine stores plain data. It is turned
off only for a file with the very bytes that a run in this work folder wrote.
"""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler import OneCycleParamScheduler
from mmengine.runner import Runner

from mmoom.integrations.mmengine.private import ANNEALINGS, PUBLISH
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.utils.patching import patched, wrapped_method

_IS_SAFE_BY_DEFAULT = hasattr(torch.serialization, 'get_unsafe_globals_in_checkpoint')
_DIGESTS = 'mmoom/checkpoints.sha256'
_STORED_METHODS = (
    (HistoryBuffer, ('min', 'max', 'mean', 'current')),
    (OneCycleParamScheduler, ANNEALINGS),
)


def accept_own_checkpoints(runner: Runner, cleanup: ExitStack) -> None:
    """One hook calls it in `before_run`."""

    def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with patched(torch, 'load', functools.partial(_load, torch.load, Path(runner.work_dir))):
            return method(*args, **kwargs)

    loaders: list[tuple[Any, str]] = [(runner, 'resume'), (runner, 'load_checkpoint')]
    loaders += [(hook, PUBLISH) for hook in runner.hooks if hasattr(hook, PUBLISH)]
    for owner, name in loaders if _IS_SAFE_BY_DEFAULT else ():
        cleanup.enter_context(wrapped_method(owner, name, around))


@contextmanager
def noting_as_own(runner: Runner) -> Iterator[Callable[[Any], None]]:
    """Surrounds the writing of a checkpoint, and yields a function that takes its bytes."""
    if not _IS_SAFE_BY_DEFAULT:
        yield lambda _: None
        return
    digest = hashlib.sha256()
    yield digest.update
    with journal_of(runner).optional("note a checkpoint as this run's own"):
        path = Path(runner.log_dir) / _DIGESTS
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open('a') as file:
            print(digest.hexdigest(), file=file)


def _load(load: Callable[..., Any], work_dir: Path, file: Any, *args: Any, **kwargs: Any) -> Any:
    if 'weights_only' in kwargs:  # a newer mmengine has decided for itself
        return load(file, *args, **kwargs)
    # Leaving the context takes its entries off torch's list, even those that the user had added.
    known = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([one for one in _data_types() if one not in known]):
            return load(file, *args, **kwargs)
    except pickle.UnpicklingError:
        if not isinstance(file, (str, os.PathLike)):  # as from remote storage
            raise
        with open(file, 'rb') as opened:
            if not _is_own(opened, work_dir):
                raise
            opened.seek(0)
            return load(opened, *args, **kwargs, weights_only=False)


def _is_own(file: Any, work_dir: Path) -> bool:
    digest = hashlib.sha256()
    while piece := file.read(2**20):
        digest.update(piece)
    return any(digest.hexdigest() in one.read_text() for one in work_dir.glob(f'*/{_DIGESTS}'))


def _data_types() -> list[Any]:
    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    numbers = {type(np.dtype(code)) for code in '?bhilqBHILQefdSU'}
    # A file names the first two by the module that its own version of NumPy had them in.
    modules = ('numpy.core.multiarray', 'numpy._core.multiarray')
    return [
        *((maker, f'{module}.{maker.__name__}') for maker in makers for module in modules),
        *numbers,
        np.ndarray,
        np.dtype,
        ConfigDict,
        *(owner for owner, _ in _STORED_METHODS),
        (_stored_method, 'builtins.getattr'),
    ]


def _stored_method(owner: Any, name: str) -> Any:
    """A pickle names a method through `getattr`, which would reach any code at all."""
    if not any(owner is kind and name in names for kind, names in _STORED_METHODS):
        raise pickle.UnpicklingError(f'The file asks for the attribute {name!r} of {owner!r}.')
    return getattr(owner, name)
