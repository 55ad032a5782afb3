"""Draw a small detection set in Pascal VOC layout: `python -m demokit.shapes FOLDER`."""

from __future__ import annotations

import random
import sys
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from PIL import Image, ImageDraw

SIDE = 192
COLOURS = {'disc': (220, 70, 60), 'square': (60, 190, 90), 'triangle': (70, 110, 230)}


def draw_set(folder: Path, train: int = 256, val: int = 48) -> None:
    """The same counts always give the same files."""
    for part in ('JPEGImages', 'Annotations', 'ImageSets/Main'):
        (folder / part).mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for split, count in dict(train=train, val=val).items():
        names = [f'{split}_{index:03d}' for index in range(count)]
        for name in names:
            image, annotation = _draw_scene(rng)
            image.save(folder / 'JPEGImages' / f'{name}.jpg', quality=90)
            ElementTree(annotation).write(folder / 'Annotations' / f'{name}.xml')
        (folder / 'ImageSets' / 'Main' / f'{split}.txt').write_text('\n'.join(names) + '\n')


def _draw_scene(rng: random.Random) -> tuple[Image.Image, Element]:
    image = Image.new('RGB', (SIDE, SIDE), tuple(rng.randint(20, 70) for _ in range(3)))
    pen = ImageDraw.Draw(image)
    annotation = Element('annotation')
    _add_fields(SubElement(annotation, 'size'), width=SIDE, height=SIDE)
    half = SIDE // 2
    # A quarter of the image each, so that no shape hides another.
    for column, row in rng.sample([(0, 0), (0, 1), (1, 0), (1, 1)], rng.randint(2, 4)):
        shape, side = rng.choice(list(COLOURS)), rng.randint(half * 2 // 5, half - 8)
        left, top = (at * half + rng.randint(1, half - side - 1) for at in (column, row))
        right, bottom = left + side, top + side
        colour = tuple(level + rng.randint(-25, 25) for level in COLOURS[shape])
        if shape == 'triangle':
            pen.polygon([(left, bottom), (right, bottom), (left + side // 2, top)], colour)
        else:
            (pen.ellipse if shape == 'disc' else pen.rectangle)((left, top, right, bottom), colour)
        label = SubElement(annotation, 'object')
        _add_fields(label, name=shape)
        # VOC counts pixels from 1.
        corners = dict(xmin=left + 1, ymin=top + 1, xmax=right + 1, ymax=bottom + 1)
        _add_fields(SubElement(label, 'bndbox'), **corners)
    return image, annotation


def _add_fields(parent: Element, **fields: object) -> None:
    for tag, value in fields.items():
        SubElement(parent, tag).text = str(value)


if __name__ == '__main__':
    draw_set(Path(sys.argv[1]))
