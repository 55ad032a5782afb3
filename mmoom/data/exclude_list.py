"""The list of files to train without: one path a line. People edit it too."""

from __future__ import annotations

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, NamedTuple

# Windows PowerShell saves text as UTF-16.
_UTF_16 = {codecs.BOM_UTF16_LE: 'utf-16-le', codecs.BOM_UTF16_BE: 'utf-16-be'}
_PATH_AND_COMMENT = re.compile(r"""(?:["'“”‘’](.+?)["'“”‘’]|(.+?))[\s,;]*(?:\s#.*)?""")  # noqa: RUF001


class UnusableList(ValueError):
    """The message says why, and what to do."""


@dataclass(frozen=True)
class ExcludeOptions:
    """`exclude` becomes a tuple of the lists' paths."""

    exclude: Any = ()

    def __post_init__(self) -> None:
        given = () if self.exclude is None else self.exclude
        paths = given if isinstance(given, (list, tuple)) else [given]
        if not all(isinstance(path, (str, os.PathLike)) and path for path in paths):
            raise ValueError(
                f"exclude must be the path of a list of files, such as 'bad.txt', not {given!r}."
            )
        object.__setattr__(self, 'exclude', tuple(dict.fromkeys(map(os.fspath, paths))))


class Line(NamedTuple):
    source: str
    number: int
    text: str

    def __str__(self) -> str:
        return f'{self.text!r} ({self.source}, line {self.number})'

    def readings(self) -> list[str]:
        """As it stands, since a name may hold any sign, and then without quotes or a comment."""
        found = _PATH_AND_COMMENT.fullmatch(self.text)
        return [self.text, *filter(None, found.groups() if found else ())]


def line_to_paste(path: str) -> str:
    # mmengine fills in {{...}} anywhere in a config's text.
    literal = repr(path).replace('{{', r'{\x7b')
    return f"dict(type='mmoom.NaNSkipHook', exclude={literal})"


def read_lines(path: str | os.PathLike[str]) -> list[Line]:
    """Those that are neither blank nor comments."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UnusableList(
            f"{os.path.abspath(path)} can't be read ({error.strerror}). "
            '`mmoom check CONFIG --exclude-list FILE` writes such a list.'
        ) from error
    if '\0' in (text := content.decode(*_codec_of(content))):
        raise UnusableList(f'{path} is not text, or mixes encodings. Save it as UTF-8.')
    # Files that were joined have a byte order mark in the middle too.
    lines = enumerate(map(str.strip, text.replace('\ufeff', '').splitlines()), 1)
    return [Line(str(path), number, one) for number, one in lines if one and one[0] != '#']


def add_to(path: str | os.PathLike[str], files: Iterable[str]) -> list[str]:
    """Append the files that it lacks, and return them. What it holds stays, byte for byte.

    A new list is UTF-8. A name with a line break can't be a line, and is passed over.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, 'a+b') as stream:
        stream.seek(0)
        content = stream.read()
        encoding, errors = _codec_of(content)
        text = content.decode(encoding, errors).lstrip('\ufeff')
        if '\0' in text:
            raise OSError(f'{path} is not a text file.')
        known = {line.strip() for line in text.splitlines()}
        added = [
            file
            for file in dict.fromkeys(files)
            if file.strip() not in known and file.splitlines() == [file]
        ]
        if added:
            newline = '\r\n' if '\r\n' in text else '\n'
            start = newline if text and not text.endswith(('\n', '\r')) else ''
            stream.write((start + newline.join(added) + newline).encode(encoding, errors))
    return added


def _codec_of(content: bytes) -> tuple[str, str]:
    """A file's name need not be valid in any encoding."""
    encoding = _UTF_16.get(content[:2], 'utf-8')
    return encoding, 'surrogateescape' if encoding == 'utf-8' else 'replace'
