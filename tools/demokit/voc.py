"""Check a Pascal VOC folder, and choose the images that the demo uses."""

from __future__ import annotations

import itertools
import json
import math
import random
from pathlib import Path
from typing import Callable, NamedTuple
from xml.etree import ElementTree

# A fixed number of images keeps the demo as long on a large set as on a small one.
TRAIN_IMAGES, VAL_IMAGES = 256, 48
_SPLITS = (('train', 'val'), ('trainval', 'test'), ('train', 'test'))


class BadFolder(ValueError):
    """The message names the file, and what is wrong with it."""


class Selection(NamedTuple):
    folder: Path
    classes: list[str]
    train: list[str]
    val: list[str]

    def save(self, destination: Path) -> Path:
        """Write what the demo's config reads, and return the path for its DEMO_DATA."""
        data = dict(folder=str(self.folder), classes=self.classes)
        epoch = itertools.islice(itertools.cycle(self.train), TRAIN_IMAGES)
        for split, names in dict(train=epoch, val=self.val).items():
            listing = destination / f'{split}.txt'
            listing.write_text(''.join(f'{name}\n' for name in names), encoding='utf-8')
            data[split] = str(listing)
        path = destination / 'data.json'
        path.write_text(json.dumps(data))
        return path


def select(folder: Path) -> Selection:
    folder = folder.resolve()
    if not folder.is_dir():
        raise BadFolder(f'{folder} is not a folder.')
    for part in ('Annotations', 'JPEGImages'):
        if not (folder / part).is_dir():
            inside = next(folder.glob('*/Annotations'), None)
            hint = f' Did you mean {inside.parent}?' if inside else ''
            raise BadFolder(f'{folder} has no {part} folder, so it is not in VOC layout.{hint}')
    train, val = _split(folder)
    train, val = _at_most(TRAIN_IMAGES, train), _at_most(VAL_IMAGES, val)
    trained, validated = (
        {label for name in names for label in _labels(folder, name)} for names in (train, val)
    )
    if not trained or not validated:
        purpose = 'validation' if trained else 'training'
        raise BadFolder(f'{folder}: no {purpose} image has an <object> in its annotation.')
    return Selection(folder, sorted(trained | validated), train, val)


def _split(folder: Path) -> tuple[list[str], list[str]]:
    for pair in _SPLITS:
        train, val = (folder / 'ImageSets' / 'Main' / f'{split}.txt' for split in pair)
        if train.is_file() and val.is_file():
            return _listed(train), _listed(val)
    names = sorted(path.stem for path in (folder / 'Annotations').glob('[!.]*.xml'))
    if len(names) < 2:
        raise BadFolder(f'{folder / "Annotations"} has fewer than two .xml files.')
    return [name for index, name in enumerate(names) if index % 5], names[::5]


def _listed(listing: Path) -> list[str]:
    try:
        lines = listing.read_text(encoding='utf-8-sig').splitlines()
    except UnicodeDecodeError as error:
        raise BadFolder(f'{listing} is not UTF-8 text. Save it as UTF-8.') from error
    names = [line.strip() for line in lines if line.strip()]
    if not names:
        raise BadFolder(f'{listing} lists no image.')
    return names


def _at_most(count: int, names: list[str]) -> list[str]:
    # Not the first ones, since lists are often sorted by class.
    return names if len(names) <= count else random.Random(0).sample(names, count)


def _labels(folder: Path, name: str) -> list[str]:
    """Read one annotation as mmdet's XMLDataset will, whose own errors name no file."""
    path = folder / 'Annotations' / f'{name}.xml'
    for needed in (path, folder / 'JPEGImages' / f'{name}.jpg'):
        if not needed.is_file():
            raise BadFolder(f'The image {name!r} needs {needed}, which is missing.')
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadFolder(f'{path} is not readable XML: {error}.') from error
    if root.tag != 'annotation':
        raise BadFolder(f'{path} is not a VOC annotation: it starts with <{root.tag}>.')
    if root.find('size') is not None:
        for side in ('width', 'height'):
            _check_number(path, root, f'size/{side}', int)
    labels = []
    for item in root.findall('object'):
        label = item.findtext('name', '')
        if not label or label != label.strip():
            raise BadFolder(f'{path}: the <name> {label!r} is empty or has spaces around it.')
        for corner in ('xmin', 'ymin', 'xmax', 'ymax'):
            _check_number(path, item, f'bndbox/{corner}', float)
        if item.find('difficult') is not None:
            _check_number(path, item, 'difficult', int)
        labels.append(label)
    return labels


def _check_number(
    path: Path, parent: ElementTree.Element, field: str, parse: Callable[[str], float]
) -> None:
    text = parent.findtext(field)
    try:
        if math.isfinite(parse(text or '')):
            return
    except ValueError:
        pass
    found = 'missing' if text is None else repr(text)
    wanted = 'a whole number' if parse is int else 'a number'
    raise BadFolder(f'{path}: <{field}> is {found}, and must be {wanted}.')
