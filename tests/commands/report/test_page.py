import html
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from mmoom.commands.report.write import PAGE_NAME, write_report
from tests.commands.report.sample_run import events_of, sample, write_eventful_run

MARKUP = '"><script>document.title = 1</script><b id=x>$\\oops$ &amp; 猫'
# The page allows no script of its own, so a second page frames it and looks inside.
_INSPECTOR = """<meta charset=utf-8><body><iframe src="%s" width=%d onload="
  const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
  document.body.textContent = JSON.stringify({
    text: page.body.innerText,
    pictures: all('img').map(image => image.naturalWidth),
    foreign: all('script, #x, link, [src]:not([src^=data]), [href]:not([href^=\\'#\\'])').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  })"></iframe>"""


def seen_in_chromium(folder, width):
    chromium = shutil.which('chromium') or shutil.which('chromium-browser')
    if chromium is None:
        pytest.skip('chromium is not on PATH')
    inspector = folder / 'inspector.html'
    inspector.write_text(_INSPECTOR % (PAGE_NAME, width))
    flags = shlex.split(
        '--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking '
        '--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom'
    )
    if hasattr(os, 'geteuid') and os.geteuid() == 0:
        flags.append('--no-sandbox')
    command = [chromium, *flags, f'--user-data-dir={folder / "profile"}', inspector.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding='utf-8').stdout
    return json.loads(html.unescape(re.search('<body>(.*)</body>', dom, re.DOTALL)[1]))


def test_chromium_shows_every_part_offline_and_users_text_stays_text(tmp_path):
    write_eventful_run(tmp_path)
    events = events_of(tmp_path)
    batch = [sample(f'file {MARKUP}\udcff', flaws=[f'flaw {MARKUP}'])]
    events.write('non_finite', 'train', 60, 'skip', message=f'said {MARKUP}', samples=batch)
    events.write('leak', 'train', 60, 'report', gauge='gpu', holder=f'held {MARKUP}')
    events.write('memory', 'train', 60, 'sample', **{MARKUP[-25:-2]: 5})
    write_report(tmp_path)

    seen = seen_in_chromium(tmp_path, width=420)
    chart, _, thumbnail = seen['pictures']
    assert chart > 1000 and thumbnail == 320
    assert (seen['foreign'], seen['overflow']) == (0, 0)
    for expected in (
        *(f'{role} {MARKUP}' for role in ('file', 'flaw', 'said', 'held')),
        'Stopped at iteration 60',
        'model.history',
        'Box 1 has no area.',
        'File not found',
        'backbone.stage1, neck (in 2 chunks)',
    ):
        assert expected in seen['text']


def test_a_long_run_keeps_both_ends_and_says_what_it_leaves_out(tmp_path):
    events = events_of(tmp_path)
    for i in range(1, 1001):
        events.write('oom', 'train', i, 'skip', message=f'event {i}.', samples=[sample(i)])
    write_report(tmp_path)
    page = (tmp_path / PAGE_NAME).read_text(encoding='utf-8')
    assert 'event 1.' in page and 'event 1000.' in page and 'event 500.' not in page
    assert 'Not shown: 800 middle rows.' in page and 'Not shown: 952 more samples.' in page


def test_only_the_newest_runs_are_shown(tmp_path):
    for number in range(22):
        events_of(tmp_path, f'run{number:02}').write('headroom', 'train', 1, 'advise')
    summary = write_report(tmp_path)
    assert summary.startswith('Not shown: 2 older runs.\nRun run02')
    assert (tmp_path / PAGE_NAME).read_text(encoding='utf-8').count('<section') == 20
