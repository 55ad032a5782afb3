"""The list of files to train without: one path a line. People edit it too."""

from __future__ import annotations

import codecs
import os
from pathlib import Path
from typing import Iterable

# Windows PowerShell saves text as UTF-16.
_UTF_16 = {codecs.BOM_UTF16_LE: 'utf-16-le', codecs.BOM_UTF16_BE: 'utf-16-be'}


def add_to(path: str | os.PathLike[str], files: Iterable[str]) -> list[str]:
    """Append the files that it lacks, and return them. What it holds stays, byte for byte.

    A new list is UTF-8. A name with a line break can't be a line, and is passed over.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, 'a+b') as stream:
        stream.seek(0)
        content = stream.read()
        encoding = _UTF_16.get(content[:2], 'utf-8')
        # A file's name need not be valid in any encoding.
        errors = 'surrogateescape' if encoding == 'utf-8' else 'replace'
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
