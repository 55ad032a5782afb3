"""Find the images of val and test that are in train too, also as copies with other names."""

from __future__ import annotations

import filecmp
import os
import zlib
from contextlib import suppress
from typing import Any, Hashable, Mapping

import numpy as np

from mmoom.commands.check.findings import Findings

_STRIDE = 16


class Overlap:
    """Val and test are read first, and kept. Train only looks them up, so it takes no memory.

    held_out: for train, the fingerprints of each other split.
    """

    def __init__(self, held_out: Mapping[str, Mapping[Hashable, str]] | None = None) -> None:
        self._held_out = held_out

    def note(self, path: str, image: Any, findings: Findings) -> None:
        if self._held_out is None:
            findings.fingerprints[_fingerprint(path, image)] = path
        elif self._held_out:
            fingerprint = _fingerprint(path, image)
            for split, paths in self._held_out.items():
                if (other := paths.get(fingerprint)) and _are_the_same(path, other):
                    findings.twins.setdefault((split, other), path)


def _fingerprint(path: str, image: Any) -> Hashable:
    if not isinstance(image, np.ndarray) or image.ndim < 2:
        return os.path.abspath(path)
    return zlib.crc32(image[::_STRIDE, ::_STRIDE].tobytes())


def _are_the_same(path: str, other: str) -> bool:
    with suppress(OSError):
        return path == other or filecmp.cmp(path, other, shallow=False)
    return False
