"""Check a hook's arguments, and join those that several hooks give for one feature."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from typing import Any, Collection, Iterable

from mmoom.errors import TrainingStopped


def refuse_unknown(hook: type[Any], names: Iterable[str]) -> None:
    parameters = list(inspect.signature(hook.__init__).parameters.values())[1:]
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        return
    known = [one.name for one in parameters]
    for name in (name for name in names if name not in known):
        guess = ''.join(
            f' Did you mean {one}?' for one in difflib.get_close_matches(name, known, 1)
        )
        raise TypeError(
            f'{hook.__name__} has no argument {name!r}.{guess} It takes {", ".join(known)}.'
        )


def chosen_in(options: Any, named: Collection[str]) -> dict[str, Any]:
    """The fields that the user has `named`, or that a subclass has changed."""
    return {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
        if field.init and (field.name in named or getattr(options, field.name) != field.default)
    }


def joined(hook: str, earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    for name in earlier.keys() & later.keys():
        if earlier[name] != later[name] and not isinstance(later[name], tuple):
            raise TrainingStopped(
                f'{hook} is in the config twice, with different arguments: '
                f'{name}={earlier[name]!r} and {name}={later[name]!r}. Keep one.'
            )
    return overlaid(earlier, later)


def overlaid(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Later values win, but tuples add up: a second exclude list must not undo the first."""
    added = {k: earlier.get(k, ()) + v for k, v in later.items() if isinstance(v, tuple)}
    return {**earlier, **later, **added}
