"""Run `mmoom report`: write the HTML page for a work folder, and return its summary."""

from __future__ import annotations

from pathlib import Path

from mmoom.commands.report.markup import write_page
from mmoom.commands.report.page import render_page
from mmoom.commands.report.runs import MAX_RUNS, find_runs
from mmoom.commands.report.summary import summarize
from mmoom.utils.text import counted

PAGE_NAME = 'mmoom_report.html'


def write_report(work_dir: Path, output: Path | None = None) -> str:
    """Raises ValueError for a folder without readable events, and OSError for a bad path."""
    runs = find_runs(work_dir)
    shown, left_out = runs[:MAX_RUNS], len(runs[MAX_RUNS:])
    folder = work_dir if work_dir.is_dir() else work_dir.parent
    page = render_page(folder.resolve().name, shown, left_out)
    output = write_page(page, output or folder, PAGE_NAME)

    # The newest run comes last, where a terminal shows it.
    lines = [f'Not shown: {counted(left_out, "older run")}.'] if left_out else []
    return '\n'.join([*lines, *map(summarize, reversed(shown)), f'Wrote {output}'])
