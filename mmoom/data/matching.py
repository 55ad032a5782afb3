"""Find the dataset's files that the lines of an exclude list mean, on this machine."""

from __future__ import annotations

import filecmp
import functools
import operator
import os
import posixpath
import unicodedata
from collections import defaultdict
from itertools import takewhile
from typing import Callable, Iterable, NamedTuple, Sequence

from mmoom.data.exclude_list import Line, UnusableList
from mmoom.utils.text import listed


class DataFile(NamedTuple):
    """`path` is as the dataset spells it. `root` is its data_root, if it has one."""

    path: str
    root: str = ''


class Matches(NamedTuple):
    """`unmatched` has, for each such line, the files that only have a similar name."""

    files: set[str]
    unmatched: dict[Line, list[str]]


def match(lines: Sequence[Line], files: Iterable[DataFile]) -> Matches:
    """Raises UnusableList if a line fits several files equally well."""
    wanted = {_stem(reading) for line in lines for reading in line.readings()}
    by_stem: dict[str, dict[DataFile, None]] = defaultdict(dict)
    for file in files:
        if (stem := _stem(file.path)) in wanted:
            by_stem[stem][file] = None
    found = Matches(set(), {})
    for line in lines:
        meant = (_meant_by(text, by_stem[_stem(text)]) for text in line.readings())
        paths = next(filter(None, meant), [])
        if len(paths) > 1 and len({os.path.realpath(path) for path in paths}) > 1:
            raise UnusableList(
                f'{line} could mean {listed(paths, most=5)}. Write as much of the path as tells '
                'them apart, with a line for each file to leave out.'
            )
        found.files.update(paths)
        if not paths:
            similar = (one.path for text in line.readings() for one in by_stem[_stem(text)])
            found.unmatched[line] = list(dict.fromkeys(similar))
    return found


def _meant_by(text: str, files: Iterable[DataFile]) -> list[str]:
    """The file at that very path, or else those whose paths end most like it."""
    here = _parts(os.path.abspath('/'.join(text.split('\\'))))
    written = [part for part in _parts(text) if part != '..']
    scores = {}
    for file in files:
        own = _parts(os.path.abspath(file.path))
        shared = sum(takewhile(bool, map(operator.eq, reversed(written), reversed(own))))
        if own == here:
            return [file.path]
        if shared and _is_the_same(written, here, file, own, shared):
            scores[file.path] = shared
    return [path for path, score in scores.items() if score == max(scores.values())]


def _is_the_same(
    written: list[str], here: list[str], file: DataFile, own: list[str], shared: int
) -> bool:
    """val/1.jpg must not take train/1.jpg with it, but a moved or copied data root is the same."""
    if _are_both(os.path.samefile, _path(here), file.path):
        return True
    # Without a data_root, the file's folder stands for it.
    below_root = 2
    if file.root and own[: len(root := _parts(os.path.abspath(file.root)))] == root:
        below_root = len(own) - len(root)
    if shared < min(len(written), below_root):
        return False
    above = slice(-shared - 2, -shared - 1)
    if not file.root and written[above] and written[above] == own[above]:
        return False  # two folders side by side, such as data/val and data/train
    others = [_path(here)] * os.path.isfile(_path(here))
    if shared < len(written):
        beside = [*own[: -shared - 1], *written[-shared - 1 :]]
        others += [_path(beside)] * os.path.isdir(_path(beside[:-shared]))
    return all(_are_both(_are_copies, other, file.path) for other in others)


def _are_copies(first: str, second: str) -> bool:
    """Two splits may share an image, so the folders must hold the same names too."""
    folders = (os.path.dirname(os.path.abspath(path)) for path in (first, second))
    return filecmp.cmp(first, second) and _hold_the_same_names(*folders)


@functools.lru_cache(maxsize=64)
def _hold_the_same_names(first: str, second: str) -> bool:
    return set(os.listdir(first)) == set(os.listdir(second))


def _are_both(compare: Callable[[str, str], bool], first: str, second: str) -> bool:
    try:
        return compare(first, second)
    except (OSError, UnicodeError):
        return False


def _parts(path: str) -> list[str]:
    # macOS stores an accent apart from its letter.
    path = unicodedata.normalize('NFC', path).replace('\\', '/')
    return [part for part in posixpath.normpath(path).split('/') if part]


def _path(parts: Sequence[str]) -> str:
    return os.sep * (os.name != 'nt') + os.sep.join(parts)


def _stem(path: str) -> str:
    name = path.replace('\\', '/').rpartition('/')[2]
    return unicodedata.normalize('NFC', posixpath.splitext(name)[0]).casefold()
