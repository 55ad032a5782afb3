"""A small picture of a sample's file, with its boxes."""

from __future__ import annotations

import io
import warnings
from pathlib import Path
from typing import Container, Protocol, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

_SIDE = 320
_MAX_PIXELS = 150_000_000
_GOOD, _BAD = '#22d3ee', '#ff1744'


class NoPicture(Exception):
    """The thumbnail can't be drawn. The message gives the reason."""


class Pictured(Protocol):
    file: str
    mixed: bool

    @property
    def boxes(self) -> Sequence[Sequence[float | None]]: ...

    @property
    def bad_boxes(self) -> Container[int]: ...


def draw_thumbnail(sample: Pictured, run_folder: Path) -> bytes:
    """Returns a JPEG image, or raises NoPicture."""
    try:
        picture, scale = _load(_locate(sample.file, run_folder))
    except NoPicture:
        raise
    except Image.DecompressionBombError as error:
        raise NoPicture('Too large to show') from error
    except Exception as error:  # a damaged file can raise nearly anything in a decoder
        raise NoPicture('Not readable as an image') from error
    # A mosaic's boxes belong to the mosaic, not to this file.
    if not sample.mixed:
        _draw_boxes(picture, sample, scale)
    jpeg = io.BytesIO()
    picture.save(jpeg, 'JPEG', quality=88, subsampling=0)
    return jpeg.getvalue()


def _locate(file: str, run_folder: Path) -> Path:
    """A path is relative to where training started, usually a parent of the work folder."""
    for base in (Path.cwd(), run_folder, *run_folder.parents):
        if (base / file).is_file():
            return base / file
    raise NoPicture('File not found')


def _load(path: Path) -> tuple[Image.Image, float]:
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # Pillow warns of large images; the size is checked below
        with Image.open(path) as file:
            if file.width * file.height > _MAX_PIXELS:
                raise NoPicture('Too large to show')
            scale = _SIDE / max(file.size)
            file.draft(None, (_SIDE, _SIDE))
            # OpenCV, which loads the training images, applies the orientation too.
            image = ImageOps.exif_transpose(file)
    if image.mode.startswith(('I', 'F')):
        image = _to_eight_bits(image)
    size = [max(1, round(side * _SIDE / max(image.size))) for side in image.size]
    return image.convert('RGB').resize((size[0], size[1]), reducing_gap=2), scale


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit images white."""
    step = max(1, max(image.size) // (2 * _SIDE))
    values = np.asarray(image)[::step, ::step].astype(np.float64)
    values[~np.isfinite(values)] = 0
    values -= values.min()
    return Image.fromarray((255 * values / (values.max() or 1)).astype(np.uint8))


def _draw_boxes(picture: Image.Image, sample: Pictured, scale: float) -> None:
    pen = ImageDraw.Draw(picture)
    for index in sorted(range(len(sample.boxes)), key=lambda i: i in sample.bad_boxes):
        corners = [value * scale for value in sample.boxes[index] if value is not None]
        if len(corners) < 4:
            continue
        left, right = sorted(min(max(x, 0), picture.width - 1) for x in corners[::2])
        top, bottom = sorted(min(max(y, 0), picture.height - 1) for y in corners[1::2])
        bad = index in sample.bad_boxes
        pen.rectangle((left, top, right, bottom), outline=_BAD if bad else _GOOD, width=2 + bad)
        # A box with no area would be almost invisible.
        if bad and min(right - left, bottom - top) < 4:
            x, y = (left + right) / 2, (top + bottom) / 2
            pen.ellipse((x - 12, y - 12, x + 12, y + 12), outline=_BAD, width=3)
