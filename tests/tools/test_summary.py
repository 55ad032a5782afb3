from tools.demokit.summary import compare, read_result


def result(folder, status, scalars=None, console=''):
    (folder / 'time' / 'vis_data').mkdir(parents=True)
    if scalars is not None:
        (folder / 'time' / 'vis_data' / 'scalars.json').write_text(scalars)
    (folder / 'console.log').write_text(console)
    return read_result(folder / 'console.log', status)


def test_the_summary_says_what_happened_even_if_the_hooks_lost(tmp_path):
    healthy = '{"loss": 2.0, "step": 16}\n{"loss": 1.0, "step": 32}\n'
    stock = result(tmp_path / 'stock', 0, healthy + '{"pascal_voc/mAP": 0.5, "step": 1}\n')
    killed = result(tmp_path / 'guarded', -9, '{"loss": NaN, "step": 16}\n{"loss": 1.')
    without, with_hooks = compare(stock, killed).split('With the hooks')
    assert 'mAP 0.500 after epoch 1' in without and 'all 32 iterations' in without
    assert 'not finite in 1 of 1 log lines' in with_hooks
    assert 'after iteration 16: exit status -9' in with_hooks


def test_a_run_that_never_started_shows_its_last_error(tmp_path):
    console = 'KeyError: first\n\nDuring handling:\n  raise OSError(x)\nOSError: second\n'
    failed = result(tmp_path, 1, console=console)
    assert 'after iteration 0: OSError: second' in compare(failed, failed)
