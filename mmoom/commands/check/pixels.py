"""Find the images whose format, channels or range are unlike the rest."""

from __future__ import annotations

import math
import os
import warnings
from typing import Any, BinaryIO, Callable

import numpy as np
from PIL import Image

from mmoom.commands.check.findings import Entry, Findings

# In powers of two. An 8-bit image is 7 or 8 of them from one of 0 to 1, and 4 from a 12-bit one.
_BRIGHTER, _DARKER = 4, 7
_MODES = {'1': 'black and white', 'L': 'grey', 'LA': 'grey with alpha', 'P': 'a palette'}
_START_OF_JPEG, _END_OF_JPEG = b'\xff\xd8', b'\xff\xd9'


def note_pixels(image: np.ndarray, file: str, findings: Findings) -> None:
    """`image` is as the pipeline's loader gave it."""
    channels = image.shape[2] if image.ndim == 3 else 1
    findings.looks['channels', channels].add(Entry(file, f'{channels}'))
    peak = max(float(image.max()), 0 if image.dtype.kind == 'u' else -float(image.min()))
    if not math.isfinite(peak):
        findings.add('pixel-range', Entry(file, 'it has NaN or infinite values'))
    elif peak:  # a black tile says nothing about its range
        detail = f'its {image.dtype.type.__name__} values reach {peak:.6g}'
        findings.looks['pixel-range', math.floor(math.log2(peak))].add(Entry(file, detail))


def note_file(path: str, findings: Findings) -> None:
    """Look at the file's own format, which a loader hides, and for a JPEG that is cut off."""
    try:
        with open(path, 'rb') as file:
            start = file.read(26)
            mode = _mode(file, start)
            file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
            may_be_cut = start.startswith(_START_OF_JPEG) and _END_OF_JPEG not in file.read()
    except Exception:  # it is on another storage, or in a format that only its loader knows
        return
    findings.looks['converted', mode].add(Entry(path, f'it is {mode}'))
    if may_be_cut and _is_cut(path):  # OpenCV may fill the missing rows with grey
        findings.add('damaged-file', Entry(path, 'a JPEG file that is cut off'))


def _is_cut(path: str) -> bool:
    try:
        with Image.open(path) as image:
            image.load()
    except (MemoryError, Image.DecompressionBombError):
        return False
    except OSError:
        return True
    return False


def _mode(file: BinaryIO, start: bytes) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        image = Image.open(file)
    # Pillow reads a 16-bit colour PNG as 8-bit.
    if image.mode.startswith('I;16') or (image.format == 'PNG' and start[24] == 16):
        return '16-bit'
    return _MODES.get(image.mode, image.mode)


def judge_pixels(findings: Findings) -> None:
    """Turn the rare looks into findings."""
    _judge(findings, 'channels', lambda own, usual: True, 'it has {own} channels, and most {usual}')
    _judge(
        findings,
        'pixel-range',
        lambda own, usual: not -_DARKER < own - usual < _BRIGHTER,
        '{detail}, and those of most images stay under {bound:.6g}',
    )
    named = {e.file for kind in ('channels', 'pixel-range') for e in _entries(findings, kind)}
    _judge(findings, 'converted', lambda own, usual: True, '{detail}, and most are {usual}')
    findings.groups['converted'].discard(named)  # those that it doesn't convert are faults
    findings.looks.clear()


def _entries(findings: Findings, kind: str) -> list[Entry]:
    return findings.groups[kind].entries if kind in findings.groups else []


def _judge(findings: Findings, kind: str, is_odd: Callable[[Any, Any], bool], words: str) -> None:
    groups = {value: group for (name, value), group in findings.looks.items() if name == kind}
    usual: Any = max(groups, key=lambda value: groups[value].count, default=None)
    bound = 2.0 ** (usual + 1) if kind == 'pixel-range' and groups else 0
    for own, group in groups.items():
        if own != usual and is_odd(own, usual):
            group.entries = [
                e._replace(detail=words.format(detail=e.detail, own=own, usual=usual, bound=bound))
                for e in group.entries
            ]
            findings.groups[kind].merge(group)
