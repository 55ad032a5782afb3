"""Lists as people save them, against the files of a dataset."""

import shutil

import pytest

from mmoom.data.exclude_list import UnusableList, read_lines
from mmoom.data.matching import DataFile, match

NAMES = ['train/1.jpg', 'train/2.jpg', 'train/café #3.jpg', 'val/1.jpg', 'more/train/2.jpg']
ONE, TWO, ODD, _, OTHER_TWO = (f'data/{name}' for name in NAMES)


@pytest.fixture
def meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        (tmp_path / 'data' / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / 'data' / name).write_bytes(name.encode())

    def run(text, encoding='utf-8', root='data'):
        (tmp_path / 'bad.txt').write_bytes(text.encode(encoding))
        files = [DataFile(path, root) for path in (ONE, TWO, ODD, OTHER_TWO)]
        return match(read_lines('bad.txt'), files)

    return run


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
@pytest.mark.parametrize('newline', ['\n', '\r\n', '\r'])
def test_any_editor_can_save_the_list(meant, encoding, newline):
    text = newline.join([ONE, '', '# seen on Monday', f'  {ODD} \t'])
    assert meant(text, encoding) == ({ONE, ODD}, {})


@pytest.mark.parametrize(
    'line',
    [
        '"data/train/1.jpg"',
        "'data/train/1.jpg',",
        '"data/train/1.jpg"  # blurred',
        'data/train/1.jpg # blurred',
        '.\\data\\train\\1.jpg',
        '../elsewhere/../data//train/1.jpg',
        'train/1.jpg',
        '1.jpg',
        '{cwd}/data/train/1.jpg',
        '/mnt/old/pictures/train/1.jpg',
        'D:\\pictures\\train\\1.jpg',
    ],
)
def test_any_spelling_of_a_path_means_its_file(meant, tmp_path, line):
    assert meant(line.format(cwd=tmp_path)) == ({ONE}, {})


def test_an_accent_may_be_stored_apart(meant):
    assert meant('train/cafe\u0301 #3.jpg').files == {ODD}


@pytest.mark.parametrize('root', ['data', 'data/train', ''])
@pytest.mark.parametrize('line', ['data/val/1.jpg', '/old/data/val/1.jpg', 'val/1.jpg'])
def test_a_namesake_in_another_folder_stays(meant, line, root):
    files, unmatched = meant(line, root=root)
    assert not files and list(unmatched.values()) == [[ONE]]


def test_the_old_copy_of_a_root_counts_only_while_it_is_a_copy(meant, tmp_path):
    shutil.copytree('data', 'old')
    assert meant('old/train/1.jpg').files == {ONE}
    (tmp_path / 'old/train/1.jpg').write_text('another picture')
    assert not meant('old/train/1.jpg').files


def test_a_line_that_fits_two_files_names_both(meant):
    assert meant(TWO).files == {TWO} and meant('more/train/2.jpg').files == {OTHER_TWO}
    with pytest.raises(UnusableList, match=rf"'2.jpg' \(bad.txt, line 2\) .* {TWO}, {OTHER_TWO}"):
        meant('\n2.jpg')


def test_a_list_that_is_not_readable_says_how_to_make_one(meant):
    with pytest.raises(UnusableList, match='Save it as UTF-8'):
        meant(ONE, 'utf-16-le')
    with pytest.raises(UnusableList, match='--exclude-list'):
        read_lines('absent.txt')


def test_with_no_data_root_a_line_of_another_split_takes_no_training_file(tmp_path):
    (tmp_path / 'bad.txt').write_text('pets/val/cat/1.png\n')
    found = match(read_lines(tmp_path / 'bad.txt'), [DataFile('pets/train/cat/1.png')])
    assert (found.files, *found.unmatched.values()) == (set(), ['pets/train/cat/1.png'])
