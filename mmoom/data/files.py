"""Is a missing or damaged file why a sample could not be loaded? Any other error is a bug.

mmoom decodes nothing itself. It loads the sample again, with other contents in place of one file.
That file is at fault if a sound sample's file gets further, and a damaged copy of that fails alike.
"""

from __future__ import annotations

import errno
import os
import random
import shutil
import tempfile
import traceback
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Hashable, Iterable, Iterator, NamedTuple

from mmoom.batch.samples import Flaw
from mmoom.data.file_watch import FileWatch, GotFurther, lines_of, packages_of

# Kinds of flaw
MISSING_FILE, DAMAGED_FILE = 'missing file', 'damaged file'
MISSING = Flaw.of(MISSING_FILE, 'a file that is missing')
UNDECODABLE = Flaw.of(DAMAGED_FILE, "a file that can't be decoded")
# They say something about the process or the machine, and nothing about a file.
_OF_THE_MACHINE = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EPIPE, errno.EINTR)
_MOST_BYTES_DAMAGED = 2**26
_MOST_KEPT = 1000
_HEADER = 64
_NOISE = random.Random(0).getrandbits(8 * 251).to_bytes(251, 'big')
_WEB_PAGE = b'<html>Not found</html>'
_NEVER_A_FILES = (MemoryError, NameError, ImportError, UnicodeError)  # text has many encodings


class BadFile(NamedTuple):
    """`path` is empty if the sample's bytes didn't come from a file of their own."""

    path: str
    flaw: Flaw


class FileTest:
    """For one dataset. `load(index)` must draw the same random numbers each time."""

    def __init__(self) -> None:
        self._controls: dict[Any, dict[str, set[Hashable]]] = {}
        self._damaged: dict[str, Hashable] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FileTest, ()

    def bad_file(
        self, load: Callable[[Any], Any], index: Any, error: Exception, others: Iterable[Any]
    ) -> BadFile | None:
        """Loading `index` raised `error`. `others` are samples that may be sound."""
        is_of_the_machine = getattr(error, 'errno', None) in _OF_THE_MACHINE
        if is_of_the_machine or isinstance(error, _NEVER_A_FILES):
            return None
        watch, failure, others = FileWatch(error), _signature(error), list(others)
        if _signature(_error_of(load, index, watch)) != failure:
            return None
        # The file that was opened last is the likeliest.
        paths = sorted(watch.places, key=watch.opened.__contains__)[::-1]
        for control in self._sound_samples(load, others):
            pairs = [(path, _counterpart(path, watch.places[path], control)) for path in paths]
            for path, sound in pairs:
                if sound and (flaw := self._flaw_of(path, sound, load, index, watch, error)):
                    return BadFile(path, flaw)
            if any(sound and path in watch.opened for path, sound in pairs):
                return None
        is_sound_elsewhere = any(_error_of(load, other, FileWatch()) is None for other in others)
        return _bytes_behind(error) if is_sound_elsewhere else None

    def _sound_samples(
        self, load: Callable[[Any], Any], others: list[Any]
    ) -> Iterator[dict[str, set[Hashable]]]:
        """The files of each one that loads, with the places that use them."""
        yield from list(self._controls.values())
        for other in others:
            watch = FileWatch()
            if repr(other) not in self._controls and _error_of(load, other, watch) is None:
                files = {path: at for path, at in watch.places.items() if os.path.isfile(path)}
                if len(self._controls) < len(others):
                    self._controls[repr(other)] = files
                yield files

    def _flaw_of(
        self,
        path: str,
        sound: str,
        load: Callable[[Any], Any],
        index: Any,
        watch: FileWatch,
        error: Exception,
    ) -> Flaw | None:
        failure = _signature(error)
        if self._damaged.get(path) == failure:
            return file_flaw(path) or UNDECODABLE
        with tempfile.TemporaryDirectory(prefix='mmoom_') as folder:
            substitute = Path(folder, Path(path).name)

            def error_with_it() -> Exception | None:
                return _error_of(load, index, watch.replacing(path, str(substitute)))

            shutil.copyfile(sound, substitute)
            if error_with_it() is not None:
                return None
            if flaw := file_flaw(path):
                return flaw
            with substitute.open('rb') as file:
                content = file.read(_MOST_BYTES_DAMAGED)

            def error_with(damaged: bytes) -> Exception | None:
                substitute.write_bytes(damaged)
                return error_with_it()

            with_noise, with_text = error_with(_NOISE), error_with(_WEB_PAGE)
            if not _is_the_decoders(
                error, [with_noise, error_with(_noisy_body(content))], with_text
            ):
                return None
            errors = chain((with_noise, with_text), map(error_with, _damaged_copies(content)))
            if failure not in map(_signature, errors):
                return None
        self._damaged.update({path: failure} if len(self._damaged) < _MOST_KEPT else {})
        return UNDECODABLE


def bad_file_behind(error: Exception) -> BadFile | None:
    """What an error shows by itself: that a file gives no bytes."""
    name = error.filename if isinstance(error, OSError) else None
    path = os.fspath(name) if isinstance(name, (str, os.PathLike)) else None
    return BadFile(path, flaw) if path and (flaw := file_flaw(path)) else None


def file_flaw(path: str) -> Flaw | None:
    """Why a local file gives no bytes."""
    if '://' in path:
        return None
    try:
        with open(path, 'rb') as file:
            return None if file.read(1) else Flaw.of(DAMAGED_FILE, 'an empty file')
    except FileNotFoundError:
        return MISSING
    except OSError as error:
        flaw = Flaw.of(DAMAGED_FILE, f"a file that can't be read ({error.strerror})")
        return None if error.errno in _OF_THE_MACHINE else flaw


def neighbours(index: Any, length: int) -> list[int]:
    """Near ones are likeliest to be loaded alike, and far ones to be outside a damaged folder."""
    near = [index + step for step in (-1, 1, -2, 2)] if isinstance(index, int) else []
    found = dict.fromkeys([*near, *(length * eighth // 8 for eighth in range(8)), length - 1])
    return [other for other in found if 0 <= other < length]


def _error_of(load: Callable[[Any], Any], index: Any, watch: FileWatch) -> Exception | None:
    try:
        with suppress(GotFurther), watch.applied():
            load(index)
    except Exception as error:
        return error
    return None


def _signature(error: BaseException | None) -> Any:
    """Its type and the lines that raised it, and those of the error that it wraps."""
    if error is None:
        return None
    own, in_decoder = lines_of(error)
    # Its first calls say what was asked of it. The rest depends on where the damage is.
    return type(error), (*own, *in_decoder[:2]), _signature(error.__cause__ or error.__context__)


def _counterpart(path: str, places: set[Hashable], control: dict[str, set[Hashable]]) -> str | None:
    """The sound sample's file that goes the same way through the code."""
    best = max(control, key=lambda other: len(places & control[other]), default=None)
    is_alike = best is not None and path not in control and places & control[best]
    return best if is_alike and not file_flaw(str(best)) else None


def _is_the_decoders(error: Exception, with_noise: list[Any], with_text: Any) -> bool:
    """Is it raised where garbage is refused? Later, a cut copy may only be a short sample."""
    own, in_library = lines_of(error)
    if not in_library:
        return any(one is not None and lines_of(one) == (own, []) for one in with_noise)
    refusing = (one for one in (*with_noise, with_text) if one and lines_of(one)[1])
    return any(packages_of(one)[-1] in packages_of(error) for one in refusing)


def _noisy_body(content: bytes) -> bytes:
    """One reader may look at the header, before another decodes the rest."""
    size = len(content)
    return (content[: min(_HEADER, size // 8)] + _NOISE * (size // len(_NOISE) + 1))[:size]


def _damaged_copies(content: bytes) -> Iterator[bytes]:
    """As a failed download, a full disk or a bad sector leaves a file."""
    size = len(content)
    yield bytes(size)
    ends = {size // 2, size // 2 + 1, size - 1, size - 13, size * 9 // 10, size // 10, 3, 24, 100}
    for end in sorted((end for end in ends if 0 < end < size), reverse=True):
        yield content[:end]
        yield content[:end].ljust(size, b'\0')
        yield (content[:end] + _NOISE[:16] + content[end + 16 :])[:size]


def _bytes_behind(error: Exception) -> BadFile | None:
    """Bytes from an archive or a database can't be replaced, but Pillow says if they are bad."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [one.f_code.co_name for one in frames if one.f_globals.get('__package__') == 'PIL']
    if isinstance(error, OSError) and not error.errno and {'open', 'load'} & set(calls):
        words = f'a file that raised "{type(error).__name__}: {error}"'
        return BadFile('', Flaw.of(DAMAGED_FILE, words[:300]))
    return None
