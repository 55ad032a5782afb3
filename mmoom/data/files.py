"""Is a missing or damaged file why a sample could not be loaded?"""

from __future__ import annotations

import errno
import io
import os
import re
import traceback
import warnings
from types import FrameType
from typing import Any, Iterator, NamedTuple

import numpy as np
from PIL import Image

_IMAGES = ('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp', '.ppm', '.pgm', '.gif')
_LOOKS_LIKE_A_FILE = re.compile(r'[^\n\0]{1,4000}\.[A-Za-z]\w{1,4}')
_IN_A_MESSAGE = re.compile(r"""(?='([^'\n]+)')|(?="([^"\n]+)")|(?=: (.+)$)|(\S+)""", re.MULTILINE)
# They say something about the process or the machine, and nothing about a file.
_OF_THE_MACHINE = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EPIPE, errno.EINTR)
# cv2.imread returns None for a missing file, and the next line fails on that.
_GOT_NOTHING = re.compile(r'NoneType|\.empty\(\)')
_RECORD_KEYS = ('img_path', 'filename', 'file_name')
MISSING = 'a file that is missing'


class BadFile(NamedTuple):
    """`path` is empty if the error names no file."""

    path: str
    flaw: str


def bad_file_behind(error: Exception) -> BadFile | None:
    """The file that the failed code was reading, if it is bad when we read it ourselves.

    Any other error is a bug, such as in a transform, and must reach the user.
    """
    if isinstance(error, MemoryError) or getattr(error, 'errno', None) in _OF_THE_MACHINE:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    held = [value for frame in frames[::-1] for value in list(frame.f_locals.values())]
    # The innermost record is the sample that was being loaded, also inside a mosaic.
    record = next((one for one in held if _is_record(one)), None)
    named = [path for path in _paths_in(error) if _LOOKS_LIKE_A_FILE.fullmatch(path)]
    named += [os.fspath(value) for value in held if _is_path(value)]
    if record is None:
        candidates = [path for path in named if _is_data(path) or path in _filenames(error)]
    else:
        contents = [value for value in held if isinstance(value, bytes)]
        candidates = [
            os.fspath(path)
            for key, path in record.items()
            if _is_path(path) and (_is_in_use(key, record, named) or _holds(path, contents))
        ]
    for path in dict.fromkeys(candidates):
        flaw = file_flaw(path)
        if flaw and (flaw != MISSING or _is_missed(path, error)):
            return BadFile(path, flaw)
    # As for bytes from an archive or a database. Pillow's errors about them have no errno.
    if isinstance(error, OSError) and not error.errno and _is_pillow_decoding(frames):
        return BadFile('', f'a file that raised "{type(error).__name__}: {error}"'[:300])
    return None


def file_flaw(path: str) -> str | None:
    """Why a local file can't be loaded. Pipelines decode with OpenCV or Pillow, so both try."""
    if '://' in path:
        return None
    try:
        with open(path, 'rb') as file:
            content = file.read(None if _is_data(path) else 1)
    except FileNotFoundError:
        return MISSING
    except OSError as error:
        is_its_own = error.errno not in _OF_THE_MACHINE
        return f"a file that can't be read ({error.strerror})" if is_its_own else None
    if not content:
        return 'an empty file'
    if _is_data(path) and not _decodes(path, content):
        return "a file that can't be decoded"
    return None


def _decodes(path: str, content: bytes) -> bool:
    try:
        if path.lower().endswith('.npy'):
            np.load(path, mmap_mode='r')
            return True
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # of large images and odd metadata
            Image.open(io.BytesIO(content)).load()
        return _opencv_decodes(content)
    except (MemoryError, Image.DecompressionBombError):
        return True
    except Exception:  # a damaged file can raise nearly anything in a decoder
        return False


def _opencv_decodes(content: bytes) -> bool:
    try:
        import cv2
    except ImportError:  # it comes with mmengine, and a plain PyTorch loop may have neither
        return True
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED) is not None


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and any(_is_path(value.get(key)) for key in _RECORD_KEYS)


def _is_path(value: Any) -> bool:
    is_text = isinstance(value, (str, os.PathLike))
    return is_text and bool(_LOOKS_LIKE_A_FILE.fullmatch(str(value)))


def _is_data(path: str) -> bool:
    return path.lower().endswith((*_IMAGES, '.npy'))


def _is_in_use(key: str, record: dict[str, Any], named: list[str]) -> bool:
    """A record also has files that this pipeline never opens, or has read already."""
    if key == 'img_path':
        return record.get('img') is None
    return key != 'file_name' and os.fspath(record[key]) in named


def _holds(path: Any, contents: list[bytes]) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) not in map(len, contents):
        return False
    with open(path, 'rb') as file:
        return file.read() in contents


def _filenames(error: BaseException) -> list[str]:
    name = getattr(error, 'filename', None)
    if isinstance(name, (str, os.PathLike)):
        return [os.fspath(name)]
    return list(_paths_in(error)) if isinstance(error, FileNotFoundError) else []


def _is_missed(path: str, error: Exception) -> bool:
    """A path may be absent without harm: it is optional, or a key in another storage."""
    is_named = path in str(error) or path in _filenames(error)
    if isinstance(error, OSError):
        return is_named
    got_nothing = isinstance(error, AssertionError) or bool(_GOT_NOTHING.search(str(error)))
    return (is_named or got_nothing) and os.path.isdir(os.path.dirname(path))


def _is_pillow_decoding(frames: list[FrameType]) -> bool:
    own = [one.f_code.co_name for one in frames if one.f_globals.get('__package__') == 'PIL']
    return 'open' in own or 'load' in own


def _paths_in(error: BaseException) -> Iterator[str]:
    """A worker's error arrives with its traceback as text. The last line is the message."""
    if isinstance(name := getattr(error, 'filename', None), (str, os.PathLike)):
        yield os.fspath(name)
    message = str(error).strip().rpartition('\n')[2][:4000]
    pieces = [piece for match in _IN_A_MESSAGE.findall(message) for piece in match if piece]
    # Of 'a: b c.jpg', only a piece in a folder that exists is taken for the path.
    yield from (one for one in pieces if os.path.isdir(os.path.dirname(one)))
