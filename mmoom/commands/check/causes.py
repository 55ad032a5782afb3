"""Say why a file is missing or unreadable, where a labelling tool or an editor is behind it."""

from __future__ import annotations

import codecs
import functools
import os
from contextlib import suppress
from typing import Iterator
from urllib.parse import unquote
from xml.etree import ElementTree

from mmoom.data.files import MISSING

# The tags of a Pascal VOC file that mmdet reads as numbers, and how it reads each.
_NUMBERS = {
    **dict.fromkeys(['size/width', 'size/height', 'object/difficult'], int),
    **{f'object/bndbox/{end}': float for end in ('xmin', 'ymin', 'xmax', 'ymax')},
}


def why_missing(path: str) -> str:
    folder, name = os.path.split(path)
    if '\\' in path and os.sep == '/':
        plain = os.path.normpath(path.replace('\\', '/'))
        exists = f' {plain} exists.' * os.path.isfile(plain)
        return (
            'its path has backslashes, as Label Studio and others write them on Windows.'
            f'{exists} Write / in the annotations'
        )
    for other, cause in _other_spellings(folder, name):
        if os.path.isfile(found := os.path.join(folder, other)):
            return f'{MISSING}, but {found} exists: {cause}'
    if name.strip().startswith('.') and name.count('.') == 1:
        return f'{MISSING}: its name is empty, as from a blank line in the list of samples'
    return MISSING


def why_unreadable(error: Exception, xml_path: str = '') -> str:
    if isinstance(error, KeyError):
        return f'its annotation has no {error}'
    with suppress(OSError, ElementTree.ParseError):
        tree = ElementTree.parse(xml_path)
        for place, number in _NUMBERS.items():
            for tag in tree.findall(place):
                if not (text := (tag.text or '').strip()):
                    as_labelme = ', as LabelMe writes it. Write 0 there' * (tag.tag == 'difficult')
                    return f'its <{tag.tag}> tag is empty{as_labelme}'
                try:
                    number(text)
                except ValueError:
                    whole = 'whole ' * (number is int)
                    return f'its <{tag.tag}> tag has {text!r}, and not a {whole}number'
    return f'{type(error).__name__}: {error}'


def why_unparsed(path: str) -> str:
    """How an annotation file that the toolbox failed on was saved, if that may be the cause."""
    if not path.lower().endswith(('.json', '.txt')):
        return ''
    try:
        with open(path, 'rb') as file:
            content = file.read()
    except OSError:
        return ''
    if content.startswith(codecs.BOM_UTF8):
        return 'starts with a byte order mark. Save it as UTF-8 without one'
    try:
        lines = content.decode().splitlines()
    except UnicodeDecodeError:
        return 'is not UTF-8. Save it as UTF-8'
    blank = [number for number, line in enumerate(lines, 1) if not line.strip()]
    return f'has a blank line, number {blank[0]}' if blank and path.lower().endswith('.txt') else ''


def _other_spellings(folder: str, name: str) -> Iterator[tuple[str, str]]:
    stem, suffix = os.path.splitext(name)
    yield name.replace('\ufeff', ''), 'the list starts with a byte order mark. Save it without one'
    yield stem.strip() + suffix.strip(), 'the name in the list has spaces around it'
    yield unquote(name), 'the name in the annotations is written as in a URL'
    for other in _files_by_stem(folder).get(stem.lower(), ()):
        if other.lower() == name.lower():
            yield other, 'capital letters differ'
        elif os.path.splitext(other)[1].lower() in ('.jpg', '.jpeg', '.png', '.tif', '.tiff'):
            yield other, 'the suffix differs'


@functools.lru_cache(maxsize=4)
def _files_by_stem(folder: str) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for name in os.listdir(folder or '.'):
            files.setdefault(os.path.splitext(name)[0].lower(), []).append(name)
    return files
