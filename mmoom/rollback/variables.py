"""The variables that a function uses beside its arguments."""

from __future__ import annotations

import functools
from types import CodeType, FunctionType, MethodType
from typing import Any, Callable, Iterator, NamedTuple

from mmoom.rollback.objects import is_users


class Variable(NamedTuple):
    """`holder` is a closure's cell, or a dict that has the value under `key`."""

    name: str
    holder: Any
    key: Any = None

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key)
        try:
            return self.holder.cell_contents
        except ValueError:  # not assigned yet
            return None

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.key] = value
        else:
            self.holder.cell_contents = value

    @classmethod
    def constant(cls, name: str, value: Any) -> Variable:
        return cls(name, {None: value})


def variables_of(function: Callable[..., Any]) -> Iterator[Variable]:
    """Also those of the user's other functions that it calls."""
    pending, seen = [Variable.constant('self', function)], set()
    for variable in pending:
        value = variable.get()
        if type(value) not in (functools.partial, MethodType, FunctionType):
            yield variable
        elif id(value) not in seen:
            seen.add(id(value))
            pending += _used_by(value)


def _used_by(function: Any) -> Iterator[Variable]:
    if type(function) is functools.partial:
        given = dict(function.keywords, self=function.func, args=function.args)
        yield from (Variable.constant(*item) for item in given.items())
    elif type(function) is MethodType:
        yield from (
            Variable.constant('self', one) for one in (function.__self__, function.__func__)
        )
    else:
        yield from map(Variable, function.__code__.co_freevars, function.__closure__ or ())
        if is_users(function.__globals__.get('__name__')):
            yield Variable.constant('defaults', function.__defaults__)
            codes, known = [function.__code__], function.__globals__
            for code in codes:
                codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
                yield from (Variable(name, known, name) for name in code.co_names if name in known)
