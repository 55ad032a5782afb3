"""Load and search a config, and read and write `--cfg-options`."""

from __future__ import annotations

import os
import shlex
from argparse import ArgumentParser, Namespace
from typing import Any, Iterator, Mapping, Sequence

from mmengine import Config, DictAction


def load_config(path: str, given: Sequence[str]) -> Config:
    options = parse_options(given)
    if os.path.isdir(path):  # mmengine would say that it doesn't exist
        raise ValueError(f'{path} is a folder. Give a config file.')
    try:
        config = Config.fromfile(path)
        config.merge_from_dict(options)
    except (Exception, SystemExit) as error:  # a config is a program, so it can raise anything
        raise ValueError(f"{path} can't be loaded. {type(error).__name__}: {error}") from error
    return config


def dicts_in(tree: Any, path: str = '') -> Iterator[tuple[str, Any]]:
    """Each with its dotted path."""
    if isinstance(tree, Mapping):
        yield path, tree
    if isinstance(tree, (Mapping, list, tuple)):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from dicts_in(item, f'{path}.{key}'.lstrip('.'))


def hooks_of(config: Config) -> list[dict[str, Any]]:
    return [one for _, one in dicts_in([config.get('custom_hooks'), config.get('default_hooks')])]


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
