import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools.demokit import voc
from tools.demokit.shapes import draw_set

LABELS = 'Annotations/train_001.xml'
TRAIN_LIST = 'ImageSets/Main/train.txt'


@pytest.fixture
def folder(tmp_path):
    draw_set(tmp_path / 'set', train=8, val=2)
    return tmp_path / 'set'


def test_a_small_set_is_repeated_to_fill_an_epoch(folder, tmp_path):
    data = json.loads(voc.select(folder).save(tmp_path).read_text())
    assert data['classes'] == ['disc', 'square', 'triangle']
    assert Path(data['train']).read_text().split() == [f'train_00{i}' for i in range(8)] * 32
    assert Path(data['val']).read_text().split() == ['val_000', 'val_001']


def test_a_large_set_is_sampled_from_end_to_end(tmp_path):
    draw_set(tmp_path, train=1, val=100)
    chosen = voc.select(tmp_path).val
    assert len(set(chosen)) == voc.VAL_IMAGES
    assert min(chosen) < 'val_010' and max(chosen) > 'val_090'


def test_without_lists_a_fifth_of_the_images_is_held_out(folder):
    shutil.rmtree(folder / 'ImageSets')
    selection = voc.select(folder)
    assert (len(selection.train), len(selection.val)) == (8, 2)
    assert not set(selection.train) & set(selection.val)


def test_a_list_saved_on_windows_reads_the_same(folder):
    (folder / TRAIN_LIST).write_bytes(b'\xef\xbb\xbftrain_000 \r\n\r\ntrain_001')
    assert voc.select(folder).train == ['train_000', 'train_001']


@pytest.mark.parametrize(
    ('file', 'old', 'new', 'message'),
    [
        (LABELS, '</annotation>', '', 'train_001.xml is not readable XML'),
        (LABELS, 'annotation>', 'html>', 'train_001.xml is not a VOC annotation'),
        (LABELS, 'xmin>', 'left>', 'train_001.xml: <bndbox/xmin> is missing'),
        (LABELS, '</ymax>', ',5</ymax>', r"<bndbox/ymax> is '\d+,5', and must be a number"),
        (LABELS, '</width>', '.0</width>', "<size/width> is '192.0', and must be a whole number"),
        (LABELS, '</name>', '</name><difficult>no</difficult>', "<difficult> is 'no'"),
        (LABELS, '<name>', '<name> ', 'has spaces around it'),
        (TRAIN_LIST, 'train_001', 'other', r'needs \S+other.xml, which is missing'),
    ],
)
def test_a_flaw_is_named_with_its_file(folder, file, old, new, message):
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(voc.BadFolder, match=message):
        voc.select(folder)


def test_a_missing_image_is_named(folder):
    (folder / 'JPEGImages' / 'val_001.jpg').unlink()
    with pytest.raises(voc.BadFolder, match=r'val_001\.jpg, which is missing'):
        voc.select(folder)


def test_the_demo_refuses_a_bad_folder_before_it_sets_anything_up(tools, folder, tmp_path):
    # A copy has no stacks, and -S leaves it only the standard library.
    copy = shutil.copytree(tools, tmp_path / 'checkout' / 'tools')
    command = [sys.executable, '-S', copy / 'demo.py', tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.strip().endswith(f'not in VOC layout. Did you mean {folder}?')
    assert list(copy.parent.iterdir()) == [copy]
