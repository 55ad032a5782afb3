import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.end_to_end.launch import ROOT


@pytest.mark.slow
def test_the_demo_fails_without_the_hooks_and_trains_with_them(tmp_path, monkeypatch, capfd):
    pytest.importorskip('mmdet')
    monkeypatch.syspath_prepend(ROOT / 'tools')
    monkeypatch.setattr('stacks.ensure', lambda stack: Path(sys.executable))  # never build one here
    work_dir = tmp_path / "the user's, folder"
    monkeypatch.setattr(sys, 'argv', ['demo.py', '--epochs', '3', '--work-dir', str(work_dir)])

    with pytest.raises(SystemExit) as ending:
        runpy.run_path(os.fspath(ROOT / 'tools' / 'demo.py'), run_name='__main__')

    output = capfd.readouterr().out
    assert ending.value.code == 0, output
    _, stock, guarded = re.split('^With(?:out)? the hooks$', output, flags=re.MULTILINE)
    assert re.search('Loss +not finite', stock)
    assert 'mAP 0.000' in stock
    assert re.search('Crashed +after iteration 64: RuntimeError: CPU out of memory', stock)

    assert '3 batches skipped; at fault: train_000.jpg' in guarded
    assert 'ran out at iteration 65; recompute (exact)' in guarded
    assert 'KeepBatchesHook.images' in guarded
    assert float(re.search(r'mAP (\S+) after epoch 3', guarded)[1]) > 0.2
    assert re.search('Finished +all 96 iterations', guarded)
    page = work_dir / 'with_hooks' / 'mmoom_report.html'
    assert output.endswith(f'Wrote {page}\n')
    assert 'train_000.jpg' in page.read_text(encoding='utf-8')
