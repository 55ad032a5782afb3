import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.end_to_end.launch import BCCD, ROOT
from tests.support import devices


@pytest.fixture
def demo(tmp_path, monkeypatch, capfd):
    """Returns the summaries of the runs without and with the hooks, and the report's path."""
    pytest.importorskip('mmdet')
    monkeypatch.syspath_prepend(ROOT / 'tools')
    monkeypatch.setattr('stacks.ensure', lambda stack: Path(sys.executable))  # never build one here
    work_dir = tmp_path / "the user's, folder"

    def run(*arguments):
        options = ['--epochs', '3', '--work-dir', str(work_dir), '--device', devices.name()]
        monkeypatch.setattr(sys, 'argv', ['demo.py', *options, *arguments])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(os.fspath(ROOT / 'tools' / 'demo.py'), run_name='__main__')
        output = capfd.readouterr().out
        assert ending.value.code == 0, output
        page = work_dir / 'with_hooks' / 'mmoom_report.html'
        assert output.endswith(f'Wrote {page}\n')
        return *re.split('^With(?:out)? the hooks$', output, flags=re.MULTILINE)[1:], page

    return run


def assert_only_the_hooks_survive_the_faults(stock, guarded):
    assert re.search('Loss +not finite', stock)
    assert 'mAP 0.000' in stock
    error = 'RuntimeError: CPU' if devices.name() == 'cpu' else 'torch.OutOfMemoryError: CUDA'
    assert re.search(f'Crashed +after iteration 64: {error} out of memory', stock)
    assert 'ran out at iteration 65; recompute (exact)' in guarded
    assert re.search(r'Spike +iteration 50 skipped; at fault: \S+\.jpg', guarded)
    assert 'KeepBatchesHook.images' in guarded
    assert 'SIGTERM in iteration 94; resumed (exact)' in guarded
    assert '1 rank, 1 restart,' in guarded
    assert '31 x out of memory: recomputed' in guarded  # the last epoch, less its NaN batch
    assert re.search('Finished +all 96 iterations', guarded)
    assert re.search("Weights +identical to the reference run's", guarded)


@pytest.mark.slow
@pytest.mark.only_on('cpu', reason='the next test is its form for CUDA')
def test_the_demo_fails_without_the_hooks_and_trains_with_them(demo):
    stock, guarded, page = demo('--reference')
    assert_only_the_hooks_survive_the_faults(stock, guarded)
    assert '3 batches skipped; at fault: train_000.jpg' in guarded
    assert float(re.search(r'mAP (\S+) after epoch 3', guarded)[1]) > 0.2
    assert 'train_000.jpg' in page.read_text(encoding='utf-8')


@pytest.mark.slow
@pytest.mark.only_on('simulated', reason='on a real GPU, tools/check_gpu.py runs the demo itself')
def test_the_demo_on_cuda_ends_with_the_reference_runs_weights(demo):
    stock, guarded, _ = demo('--reference', *([str(BCCD)] if BCCD.is_dir() else []))
    assert_only_the_hooks_survive_the_faults(stock, guarded)
    assert '3 batches skipped; at fault: ' in guarded
