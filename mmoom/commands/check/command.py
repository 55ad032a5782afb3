"""Run `mmoom check`: load a config, check its datasets, and return the text and the exit status."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Sequence

from mmengine import Config
from mmengine.registry import init_default_scope

from mmoom.commands.check.comparisons import compare_parts
from mmoom.commands.check.datasets import Split, build_splits, class_limits, drop_absent_test
from mmoom.commands.check.exclusion import refuse_as_list, write_list
from mmoom.commands.check.output import as_json, as_text, findings_of
from mmoom.commands.check.page import render_page
from mmoom.commands.check.scan import scan_splits
from mmoom.commands.config import load_config
from mmoom.commands.report.markup import write_page

PAGE_NAME = 'mmoom_check.html'


def check(
    path: str,
    given: Sequence[str],
    wants_json: bool,
    output: Path | None,
    exclude_list: str | None = None,
) -> tuple[str, int]:
    """`given` are the words of --cfg-options. Progress goes to stderr."""
    if output and not output.is_dir() and output.suffix.lower() not in ('.html', '.htm'):
        raise ValueError(f'--output must be a folder or an .html file, not {output}.')
    if exclude_list is not None:
        refuse_as_list(exclude_list)
    with redirect_stdout(sys.stderr):  # datasets print
        splits = _checked_splits(load_config(path, given), path, exclude_list is not None)
    html, page = render_page(Path(path).name, splits), None
    try:
        page = str(write_page(html, output or Path(PAGE_NAME), PAGE_NAME))
    except OSError as error:  # the findings may have taken an hour, so they are still printed
        print(error, file=sys.stderr)
    status, exclusion = int(any(one.kind.is_fault for one in findings_of(splits))), None
    try:
        exclusion = None if exclude_list is None else write_list(exclude_list, splits)
    except OSError as error:
        print(f"mmoom check: {exclude_list} can't be written: {error}", file=sys.stderr)
        status = 2
    if wants_json:
        return json.dumps(as_json(splits, page, exclusion), indent=2), status
    return as_text(splits, page, exclusion), status


def _checked_splits(config: Config, path: str, names_all: bool) -> list[Split]:
    init_default_scope(config.get('default_scope') or 'mmengine')
    splits, limits = build_splits(config, path), class_limits(config)
    scan_splits(config, splits, limits, names_all)
    drop_absent_test(splits)
    # After the scans, since a process that has run a pipeline may hang when it is forked.
    compare_parts(config, splits, limits.labels)
    for split in splits:
        split.findings.drop_consequences()
    return splits
