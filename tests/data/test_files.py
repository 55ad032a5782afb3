"""A file is blamed only if the failure follows it, and looks like that of a damaged file."""

import gzip
import io
import json
import pickle
import random
import wave
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from mmoom.data.files import bad_file_behind
from mmoom.data.loading import Collate, TolerantDataset, unpack
from tests.support.image_files import cut, picture, save


class Files:
    def __init__(self, read, length=8):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def unloaded(read, indices=range(8)):
    items = TolerantDataset(Files(read)).__getitems__(list(indices))
    samples = unpack(Collate(list)(items)).unloaded
    return [(Path(sample.file).name, *sample.flaws) for sample in samples]


def write_video(path, image):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*'mp4v'), 10, image.shape[1::-1])
    for _ in range(3):
        writer.write(image)
    writer.release()


def write_sound(path, image):
    with wave.open(str(path), 'wb') as file:
        file.setparams((1, 1, 8000, 0, 'NONE', ''))
        file.writeframes(image.tobytes())


def read_sound(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(9999), np.uint8).reshape(24, 32, 3)


def read_in_c(record):
    return torch.from_file(record['path'], size=24 * 32 * 3, dtype=torch.uint8)


FORMATS = {
    'pillow.png': (save, lambda path: Image.open(path).convert('RGB')),
    'pillow.jpg': (save, lambda path: np.array(Image.open(path).resize((8, 8)))),
    'opencv.png': (save, lambda path: cv2.imread(str(path)).shape),
    'video.mp4': (write_video, lambda path: cv2.VideoCapture(str(path)).read()[1].shape),
    'sound.wav': (write_sound, read_sound),
    'array.npy': (np.save, np.load),
    'arrays.npz': (np.savez_compressed, lambda path: np.load(path)['arr_0']),
    'tensor.pt': (lambda path, image: torch.save(torch.tensor(image), path), torch.load),
    'boxes.json': (
        lambda path, image: path.write_text(json.dumps(image.tolist())),
        lambda path: json.loads(path.read_text()),
    ),
    'own.gz': (
        lambda path, image: path.write_bytes(gzip.compress(pickle.dumps(image))),
        lambda path: pickle.loads(gzip.decompress(path.read_bytes())),
    ),
    'opened in C': (lambda path, image: image.tofile(path), lambda p: read_in_c(dict(path=str(p)))),
}


@pytest.mark.parametrize('name', FORMATS)
def test_bad_files_of_any_format_are_named(tmp_path, name):
    write, read = FORMATS[name]
    for index in range(8):
        write(tmp_path / f'{index} {name}', picture(index))
    cut(tmp_path / f'0 {name}', 0.01 if name == 'sound.wav' else 0.37)  # later, it is only short
    (tmp_path / f'3 {name}').write_bytes(b'')
    (tmp_path / f'4 {name}').unlink()
    (tmp_path / f'6 {name}').write_bytes(b'<Error>Access denied</Error>')
    assert unloaded(lambda index: read(tmp_path / f'{index} {name}')) == [
        (f'0 {name}', "a file that can't be decoded"),
        (f'3 {name}', 'an empty file'),
        (f'4 {name}', 'a file that is missing'),
        (f'6 {name}', "a file that can't be decoded"),
    ]


@pytest.fixture
def folder(tmp_path):
    for name in (f'{kind}{index}.png' for kind in ('image', 'mask') for index in range(8)):
        save(tmp_path / name, picture())
    return tmp_path


@pytest.mark.parametrize('bad', ['image5.png', 'mask5.png'])
@pytest.mark.parametrize('is_lazy', [False, True])
def test_of_a_samples_files_the_damaged_one_is_named(folder, bad, is_lazy):
    def read(index):
        images = [Image.open(folder / f'{kind}{index}.png') for kind in ('image', 'mask')]
        return [image.convert('RGB') for image in images] if is_lazy else read_at_once(index)

    def read_at_once(index):
        return [cv2.imread(str(folder / f'{kind}{index}.png')) + 0 for kind in ('image', 'mask')]

    cut(folder / bad)
    assert [name for name, _ in unloaded(read)] == [bad]


def test_a_mosaic_names_the_file_that_it_drew_and_keeps_its_random_numbers(folder):
    draws = []

    def read(index):
        others = [random.randrange(8), np.random.randint(8), int(torch.randint(8, ()))]
        draws.append(others)
        return [Image.open(folder / f'image{one}.png').convert('RGB') for one in (index, *others)]

    def seeded(load):
        draws.clear()
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return load(), random.random(), np.random.rand(), float(torch.rand(()))

    _, *expected = seeded(lambda: [read(index) for index in range(5)])
    drawn = sum(7 in others for others in draws)
    cut(folder / 'image7.png')
    found, *after = seeded(lambda: unloaded(read, range(5)))
    assert drawn and [name for name, _ in found] == ['image7.png'] * drawn and after == expected


def test_no_cache_gets_the_file_that_was_tried_in_a_bad_ones_place(folder):
    cache = {}

    def read(index):
        if index not in cache:
            image = cv2.imread(str(folder / f'image{index}.png'))
            if image is None:
                raise ValueError('it could not be read')
            cache[index] = image
        return cache[index]

    cut(folder / 'image0.png')
    assert unloaded(read) and 0 not in cache


def test_a_sound_file_that_a_transform_mishandles_is_not_blamed(folder):
    def read(index):
        name = 'float.tif' if index == 5 else 'grey.png' if index == 6 else f'image{index}.png'
        image = cv2.imread(str(folder / name), cv2.IMREAD_UNCHANGED)
        assert image is not None
        return image[:, :, 2 + (image.dtype == np.float32)]

    save(folder / 'float.tif', picture().astype(np.float32))
    save(folder / 'grey.png', picture()[..., 0])
    for index in (5, 6):
        with pytest.raises(IndexError):
            unloaded(read, [index])


@pytest.mark.parametrize(
    ('odd', 'read', 'error'),
    [
        ('1 2', lambda path: np.loadtxt(path)[:, 1:], IndexError),
        (
            '1 2\n3 9',
            lambda path: [{'2': 0, '4': 1}[w] for w in path.read_text().split()[1::2]],
            KeyError,
        ),
        ('1 2', lambda path: random.randrange(len(np.loadtxt(path).ravel()) - 3), ValueError),
        ('1 2\né 4', lambda path: path.read_text('ascii'), UnicodeDecodeError),
    ],
    ids=['one row', 'a class that the map lacks', 'shorter than a crop', 'another encoding'],
)
def test_a_sound_file_that_only_looks_like_a_cut_one_is_not_blamed(tmp_path, odd, read, error):
    for index in range(8):
        (tmp_path / f'{index}.txt').write_text(odd if index == 5 else '1 2\n3 4', 'utf-8')
    with pytest.raises(error):
        unloaded(lambda index: read(tmp_path / f'{index}.txt'))


@pytest.mark.parametrize('error', [KeyError, AttributeError, OSError, AssertionError])
@pytest.mark.parametrize('is_first', [False, True])
def test_a_bug_beside_a_damaged_or_optional_file_reaches_the_user(folder, error, is_first):
    def read(index):
        if index == 5 and is_first:
            raise error('a bug')
        optional = cv2.imread(str(folder / f'mask{index}.png'))
        image = cv2.imread(str(folder / f'image{index}.png'))
        if index == 5:
            raise error('a bug')
        return image, optional

    (folder / 'mask5.png').unlink()
    with pytest.raises(error, match='a bug'):
        unloaded(read)


def test_a_file_that_no_sample_can_do_without_or_that_all_lack_is_the_users_error(folder):
    def with_a_palette(index):
        image = Image.open(folder / f'image{index}.png').convert('RGB')
        return image, (folder / 'palette.txt').read_text() if index == 5 else ''

    for read in (with_a_palette, lambda index: Image.open(folder / 'elsewhere' / f'{index}.png')):
        with pytest.raises(FileNotFoundError):
            unloaded(read)


def test_a_fault_of_the_machine_is_not_blamed_on_a_file(folder):
    def read(index):
        with open(folder / f'image{index}.png', 'rb') as file:
            if not file.read():
                raise OSError(24, 'Too many open files')

    (folder / 'image5.png').write_bytes(b'')
    with pytest.raises(OSError, match='Too many'):
        unloaded(read)


def test_bytes_that_pillow_cannot_decode_are_blamed_without_a_name(folder):
    content = (folder / 'image0.png').read_bytes()
    [(name, flaw)] = unloaded(
        lambda index: Image.open(io.BytesIO(content[: 200 if index == 5 else None])).convert('RGB')
    )
    assert name == 'sample 5 of the dataset' and 'truncated' in flaw


def test_an_error_alone_blames_only_a_file_that_gives_no_bytes(folder):
    absent, sound = str(folder / 'absent.png'), str(folder / 'image0.png')
    assert bad_file_behind(FileNotFoundError(2, 'No such file', absent)).path == absent
    assert bad_file_behind(OSError(f'cannot identify image file {sound!r}')) is None
    assert bad_file_behind(KeyError(absent)) is None
