import io
import json
import os
import subprocess
import sys

import pytest

from mmoom.cli import main
from tests.commands.report.sample_run import write_eventful_run
from tests.diagnose.cases import FULL


def test_python_dash_m_reads_stdin_and_prints_only_json():
    command = [sys.executable, '-m', 'mmoom', 'explain', '--json', '-']
    done = subprocess.run(command, input=FULL.encode(), capture_output=True, check=True)
    answer = json.loads(done.stdout)
    assert list(answer) == ['version', 'status', 'causes', 'findings', 'notes']
    assert (answer['version'], answer['causes']) == (1, ['batch-too-large'])
    assert list(answer['findings'][0]) == ['cause', 'reason', 'advice', 'certain']


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16', 'gbk'])
def test_a_log_is_explained_whatever_wrote_it(tmp_path, capsys, encoding):
    (tmp_path / 'log').write_bytes(f'训练\r\n{FULL}'.encode(encoding))
    assert main(['explain', str(tmp_path / 'log')]) == 0
    assert capsys.readouterr().out.startswith('batch-too-large: Live tensors take 14.31 GiB')


def test_a_terminal_that_lacks_a_letter_still_gets_the_answer(tmp_path, monkeypatch):
    (tmp_path / 'log').write_text("KeyError: '猫'", encoding='utf-8')
    monkeypatch.setattr(sys, 'stdout', io.TextIOWrapper(io.BytesIO(), encoding='ascii'))
    assert main(['explain', str(tmp_path / 'log')]) == 0
    sys.stdout.seek(0)
    assert r"KeyError: '\u732b'" in sys.stdout.read()


@pytest.mark.parametrize(
    'arguments, complaint',
    [
        ('explain absent.log', 'absent.log'),
        ('explain train.log.gz', 'compressed'),
        ('explain .', 'directory'),
        ('report absent', 'absent'),
        ('report loop', 'symbolic links'),
        ('report .', 'has no mmoom events'),
    ],
)
def test_input_that_cannot_be_used_is_named(tmp_path, monkeypatch, capsys, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    os.symlink('loop', 'loop')
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    assert complaint in printed.err and not printed.out


def test_report_writes_the_page_where_it_is_told(tmp_path, capsys):
    write_eventful_run(tmp_path / 'work')
    page = tmp_path / 'new' / 'page.html'
    assert main(['report', str(tmp_path / 'work'), '--output', str(page)]) == 0
    assert capsys.readouterr().out.endswith(f'Wrote {page}\n')
    assert 'model.history' in page.read_text(encoding='utf-8')


def test_a_page_that_cannot_be_written_is_named_with_the_fix(tmp_path, capsys):
    write_eventful_run(tmp_path)
    page = tmp_path / 'data' / 'flat.png' / 'page.html'
    assert main(['report', str(tmp_path), '--output', str(page)]) == 2
    complaint = capsys.readouterr().err
    assert f"{page} can't be written" in complaint and '--output' in complaint


def test_a_reader_that_has_left_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, '-W', 'ignore', '-m', 'mmoom', 'explain', '-']
    done = subprocess.run(command, input=FULL.encode(), stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b'')


@pytest.mark.parametrize('stream', ['stdin', 'stdout'])
def test_a_closed_stream_is_named(capsys, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        assert main(['explain', '-' if stream == 'stdin' else os.devnull]) == 2
    assert 'is closed' in capsys.readouterr().err


@pytest.mark.parametrize(
    'error, status, complaint',
    [(KeyboardInterrupt(), 130, 'interrupted'), (KeyError('a'), 2, "KeyError: 'a' (at ")],
)
def test_no_error_ends_in_a_traceback(monkeypatch, capsys, error, status, complaint):
    def fail(_):
        raise error

    monkeypatch.setattr('mmoom.cli.explain_stream', fail)
    assert main(['explain', os.devnull]) == status
    assert complaint in capsys.readouterr().err
