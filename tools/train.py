"""Launch an installed toolbox's own train.py, unchanged.

usage: train.py [--toolbox NAME] CONFIG [that script's arguments]

NAME is the package: mmdet (the default), mmyolo, mmrotate, mmseg and so on.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from argparse import ArgumentParser
from pathlib import Path


def script_of(toolbox: str) -> Path:
    spec = importlib.util.find_spec(toolbox) if toolbox.isidentifier() else None
    if spec is None or spec.origin is None:
        sys.exit(f'{toolbox} is not installed for {sys.executable}. Use the Python that has it.')
    package = Path(spec.origin).parent
    # A wheel ships its scripts under .mim. A checkout has them beside the package.
    for folder in (package / '.mim', package.parent):
        if (folder / 'tools' / 'train.py').is_file():
            return folder / 'tools' / 'train.py'
    sys.exit(f'{toolbox}, in {package}, ships no tools/train.py.')


if __name__ == '__main__':
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument('--toolbox', default='mmdet')
    ours, theirs = parser.parse_known_args()
    os.execv(sys.executable, [sys.executable, str(script_of(ours.toolbox)), *theirs])
