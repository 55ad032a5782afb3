"""Read and write `--cfg-options`."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from typing import Any, Mapping, Sequence

from mmengine import DictAction


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE words as train.py does in the OpenMMLab toolboxes."""
    options: dict[str, Any] = {}
    for word in words:
        if not word.partition('=')[0] or '=' not in word:
            raise ValueError(f'--cfg-options takes KEY=VALUE, not {word!r}.')
        parsed = Namespace(options=None)
        try:
            DictAction([], 'options')(ArgumentParser(), parsed, [word])
        except AssertionError as error:
            raise ValueError(f"--cfg-options can't read {word!r}: {error}") from error
        options.update(parsed.options)
    return options


def command_line(given: Sequence[str], ours: Mapping[str, Any]) -> str:
    """Include the user's own options, because the measurement depends on them."""
    kept = [word for word in given if word.partition('=')[0] not in ours]
    added = [f'{key}={_as_text(value)}' for key, value in ours.items()]
    return shlex.join(['--cfg-options', *kept, *added])


def _as_text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f'[{",".join(map(_as_text, value))}]'
    return f'{value:.10g}' if isinstance(value, float) else str(value)
