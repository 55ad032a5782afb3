"""Run `mmoom check`: load a config, check its datasets, and return the text and the exit status."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Sequence

from mmengine import Config
from mmengine.registry import init_default_scope

from mmoom.commands.check.annotations import judge_names
from mmoom.commands.check.datasets import Split, build_split, class_limits
from mmoom.commands.check.output import as_json, as_text, findings_of
from mmoom.commands.check.page import render_page
from mmoom.commands.check.scan import note_last_batch, scan
from mmoom.commands.config import load_config
from mmoom.commands.report.markup import write_page

PAGE_NAME = 'mmoom_check.html'


def check(
    path: str, given: Sequence[str], wants_json: bool, output: Path | None
) -> tuple[str, int]:
    """`given` are the words of --cfg-options. Progress goes to stderr."""
    if output and not output.is_dir() and output.suffix.lower() not in ('.html', '.htm'):
        raise ValueError(f'--output must be a folder or an .html file, not {output}.')
    with redirect_stdout(sys.stderr):  # datasets print
        splits = _checked_splits(load_config(path, given), path)
    html, page = render_page(Path(path).name, splits), None
    try:
        page = str(write_page(html, output or Path(PAGE_NAME), PAGE_NAME))
    except OSError as error:  # the findings may have taken an hour, so they are still printed
        print(error, file=sys.stderr)
    text = json.dumps(as_json(splits, page), indent=2) if wants_json else as_text(splits, page)
    return text, int(any(one.kind.is_fault for one in findings_of(splits)))


def _checked_splits(config: Config, path: str) -> list[Split]:
    names = [
        name for name in ('train', 'val') if isinstance(config.get(f'{name}_dataloader'), dict)
    ]
    if not names:
        raise ValueError(f'{path} has neither a train_dataloader nor a val_dataloader.')
    init_default_scope(config.get('default_scope') or 'mmengine')
    splits, limits = [build_split(config, name) for name in names], class_limits(config)
    used = {name for split in splits for names in split.names for name in names.used}
    for split in splits:
        for its_names in split.names:
            judge_names(its_names, used, split.findings)
        if split.dataset is not None:
            scan(split, limits)
            if split.name == 'train':
                note_last_batch(split, config.train_dataloader)
    return splits
