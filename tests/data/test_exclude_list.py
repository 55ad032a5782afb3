import pytest

from mmoom.data.exclude_list import add_to


def test_a_new_list_is_utf_8_and_has_each_file_once(tmp_path):
    path = tmp_path / 'lists/bad.txt'
    assert add_to(path, []) == [] and path.read_bytes() == b''
    assert add_to(path, ['a/猫.jpg', 'b.jpg', 'a/猫.jpg', 'c\n.jpg']) == ['a/猫.jpg', 'b.jpg']
    assert add_to(path, ['b.jpg']) == []
    assert path.read_bytes() == 'a/猫.jpg\nb.jpg\n'.encode()


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16', 'cp1252'])
@pytest.mark.parametrize('newline', ['\n', '\r\n'])
def test_what_a_person_wrote_stays(tmp_path, encoding, newline):
    path, text = tmp_path / 'bad.txt', f'a.jpg {newline}# flou, à revoir{newline}b.jpg'
    path.write_bytes(text.encode(encoding))
    assert add_to(path, ['a.jpg', 'b.jpg', 'c.jpg']) == ['c.jpg']
    assert path.read_bytes() == f'{text}{newline}c.jpg{newline}'.encode(encoding)


def test_a_file_that_is_not_text_is_left_alone(tmp_path):
    path = tmp_path / 'epoch_1.pth'
    path.write_bytes(b'PK\3\4\0\0')
    with pytest.raises(OSError, match='not a text file'):
        add_to(path, ['a.jpg'])
    assert path.read_bytes() == b'PK\3\4\0\0'
