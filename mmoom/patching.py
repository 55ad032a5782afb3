"""Replace an attribute for a while."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Like `unittest.mock.patch.object`, but cheap enough to use several times a step."""
    previous = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)
