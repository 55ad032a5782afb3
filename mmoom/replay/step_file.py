"""A saved step: a zip file with one JSON document, and the raw bytes of its tensors."""

from __future__ import annotations

import json
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from mmoom.replay.encoding import decode, encode
from mmoom.utils.files import written_whole

VERSION = 1
SUFFIX = '.step'
_DOCUMENT = 'step.json'


class TooLarge(OSError):
    pass


def write_step(path: Path, header: dict[str, Any], contents: dict[str, Any], room: int) -> None:
    """`header` is plain JSON."""
    with written_whole(path) as partial:
        with zipfile.ZipFile(partial, 'w') as archive:

            def store(data: np.ndarray | bytes, name: str = '') -> str:
                if partial.stat().st_size + len(data) > room:
                    raise TooLarge
                name = name or f'{len(archive.filelist)}.bin'
                archive.writestr(name, bytes(data))
                return name

            document = dict(header, version=VERSION, contents=encode(contents, store))
            store(json.dumps(document).encode(), _DOCUMENT)
        if partial.stat().st_size > room:
            raise TooLarge


def read_header(path: Path) -> dict[str, Any]:
    with _opened(path) as (_, document):
        return {key: value for key, value in document.items() if key != 'contents'}


def read_contents(path: Path) -> dict[str, Any]:
    """The classes of its data samples must have been imported."""
    with _opened(path) as (archive, document):
        return decode(document['contents'], archive.read)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            # So that reading takes no more memory than the file's size.
            if any(member.compress_type for member in archive.filelist):
                raise ValueError('it is compressed, and mmoom writes no such file')
            document = json.loads(archive.read(_DOCUMENT))
            if document['version'] > VERSION:
                raise ValueError(f'its format is newer than version {VERSION}. Upgrade mmoom')
            yield archive, document
    except ValueError as error:
        raise ValueError(f"{path} can't be read: {error}.") from None
    except (zipfile.BadZipFile, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f'{path} is not a saved step, or is damaged ({error!r}).') from None
