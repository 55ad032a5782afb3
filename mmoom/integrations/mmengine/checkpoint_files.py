"""Write checkpoints and `last_checkpoint`, so that a kill or a full disk leaves the old ones."""

from __future__ import annotations

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Callable

import torch

from mmoom.utils.files import partial_of, written_whole

_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class Pointer:
    """The file that tells a bare `--resume` which checkpoint to load."""

    def __init__(self, work_dir: str) -> None:
        self.path = Path(work_dir) / 'last_checkpoint'

    def read(self) -> str | None:
        text = self.path.read_text(errors='replace') if self.path.exists() else ''
        return text.replace('\0', '').strip() or None  # a power cut can leave zeros

    def names(self, checkpoint: str | Path) -> bool:
        named = self.read()
        return named is not None and os.path.realpath(named) == os.path.realpath(checkpoint)

    def write(self, checkpoint: str | Path) -> None:
        with written_whole(self.path, may_copy=True) as partial, partial.open('w') as file:
            file.write(str(checkpoint))
            _sync(file)


def write_checkpoint(
    checkpoint: Any, name: str, pointer: Pointer, observe: Callable[[Any], None]
) -> None:
    """The file gets its name when it is whole. `observe` is given its bytes, piece by piece."""
    path = Path(os.path.realpath(name))
    partial = partial_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open('wb') as file:
            writer: Any = _Writer(file, observe)
            torch.save(checkpoint, writer)
            if writer.error is not None:
                raise writer.error
            _sync(file)
        if not _renamed(partial, path):
            if is_named := pointer.names(path):
                pointer.write(partial)
            shutil.copyfile(partial, path)
            if is_named:
                pointer.write(name)
    finally:
        if not pointer.names(partial):
            partial.unlink(missing_ok=True)


class _Writer:
    """Keeps a failure until torch is done. Its zip writer hides one, or in 1.13 aborts on it."""

    def __init__(self, file: IO[bytes], observe: Callable[[Any], None]) -> None:
        self.error: BaseException | None = None
        self._file, self._observe = file, observe

    def write(self, data: Any) -> None:
        try:
            if self.error is None:
                self._file.write(data)
                self._observe(data)
        except BaseException as error:
            self.error = error

    def flush(self) -> None:
        pass


def _renamed(partial: Path, path: Path) -> bool:
    with suppress(OSError):  # some cloud mounts can't rename
        partial.replace(path)
        return True
    return False


def _sync(file: IO[Any]) -> None:
    """The old file is deleted next, and a power cut must not find the new one in a cache."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
