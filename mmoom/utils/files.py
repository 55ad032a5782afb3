"""Write a file so that a kill or a full disk leaves no incomplete one under its name."""

from __future__ import annotations

import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

PARTIAL = '.partial'


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


@contextmanager
def written_whole(path: Path, may_copy: bool = False) -> Iterator[Path]:
    """Yield the path to write to. `may_copy`: on a mount that can't rename, copy it into place."""
    partial = partial_of(path)
    try:
        yield partial
        try:
            partial.replace(path)
        except OSError:
            if not may_copy:
                raise
            shutil.copyfile(partial, path)
    finally:
        partial.unlink(missing_ok=True)
