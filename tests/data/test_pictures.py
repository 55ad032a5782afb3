import io
import os

import numpy as np
import pytest
from PIL import Image

from mmoom.commands.report.runs import Sample
from mmoom.data import pictures
from mmoom.data.pictures import NoPicture, draw_thumbnail


def pixels(file, folder, **fields):
    jpeg = draw_thumbnail(Sample(str(file), **fields), folder)
    return np.asarray(Image.open(io.BytesIO(jpeg))).astype(int)


def is_red(pixel):
    return pixel[0] > 200 and pixel[1] < 80


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_boxes_are_scaled_with_the_picture_and_bad_ones_are_red(tmp_path, suffix):
    Image.new('RGB', (1280, 640)).save(tmp_path / f'a.{suffix}')
    boxes = [[80, 80, 400, 400], [1200, 400, 800, 80], [None, 0, 5, 5], [-1e30, 0, 1e30, 1e30]]
    picture = pixels(f'a.{suffix}', tmp_path, boxes=boxes, bad_boxes={1, 2})
    assert picture.shape == (160, 320, 3)
    assert picture[60, 20, 2] > 200 and not is_red(picture[60, 20])
    assert is_red(picture[60, 201])
    assert picture[60, 150].max() < 20


def test_a_box_with_no_area_is_circled_unless_the_sample_is_a_mosaic(tmp_path):
    Image.new('L', (320, 320)).save(tmp_path / 'a.png')
    point = dict(boxes=[[100, 100, 100, 100]], bad_boxes={0})
    assert is_red(pixels('a.png', tmp_path, **point)[100, 111])
    assert pixels('a.png', tmp_path, mixed=True, **point).max() == 0


def test_a_relative_name_is_found_above_the_run(tmp_path):
    Image.new('RGB', (4, 4), 'red').save(tmp_path / 'only_here.png')
    assert is_red(pixels('only_here.png', tmp_path / 'work_dirs' / 'run' / 'mmoom')[0, 0])


@pytest.mark.parametrize('dtype', [np.uint16, np.float32])
def test_deep_images_are_stretched_and_not_clipped(tmp_path, dtype):
    values = np.tile(np.linspace(1000, 60000, 320), (320, 1)).astype(dtype)
    values[0, 0] = np.nan if dtype is np.float32 else 0
    Image.fromarray(values).save(tmp_path / 'a.tif')
    assert pixels('a.tif', tmp_path)[100, 160, 0] == pytest.approx(128, abs=5)


def test_a_photo_is_turned_upright_as_opencv_turns_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new('RGB', (640, 320)).save(tmp_path / 'a.jpg', exif=exif)
    assert pixels('a.jpg', tmp_path).shape == (320, 160, 3)


@pytest.mark.parametrize(
    'name, reason',
    [
        ('absent.png', 'not found'),
        ('pipe', 'not found'),
        ('cut.png', 'Not readable'),
        ('large.png', 'Too large'),
    ],
)
def test_a_file_that_cannot_be_shown_says_why(tmp_path, monkeypatch, name, reason):
    monkeypatch.setattr(pictures, '_MAX_PIXELS', 100 * 100)
    Image.new('L', (101, 100)).save(tmp_path / 'large.png')
    Image.effect_noise((50, 50), 9).save(tmp_path / 'cut.png')
    os.truncate(tmp_path / 'cut.png', 200)
    os.mkfifo(tmp_path / 'pipe')
    with pytest.raises(NoPicture, match=reason):
        pixels(name, tmp_path)
