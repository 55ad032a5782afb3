from pathlib import Path

import pytest

from mmoom.utils.files import written_whole


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / 'file').write_text('old')
    with pytest.raises(OSError, match='full'), written_whole(path) as partial:
        partial.write_text('half')
        raise OSError('the disk is full')
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == 'old'


def test_where_nothing_can_be_renamed_the_file_is_copied_only_on_request(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError('no rename here')

    monkeypatch.setattr(Path, 'replace', refuse)
    with pytest.raises(OSError, match='no rename'), written_whole(tmp_path / 'a') as partial:
        partial.write_text('new')
    with written_whole(tmp_path / 'b', may_copy=True) as partial:
        partial.write_text('new')
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == dict(b='new')
