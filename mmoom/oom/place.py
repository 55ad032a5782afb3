"""Where in the model an allocation failed, from the error's traceback."""

from __future__ import annotations

from typing import Any, Iterator

from torch import nn

from mmoom.utils.autograd import frames_of

# An attribute of the toolbox's object, and what to do with it.
_REMEDIES = {
    'gpu_assign_thr': 'set gpu_assign_thr=100 on that assigner, to run crowded images on the CPU',
    'with_cp': 'set with_cp=True there',
}


def describe_place(error: Exception, model: nn.Module, with_remedy: bool = True) -> str | None:
    """The innermost part of the model that was running. Backward has no frames, and gives None."""
    parts = list(_parts_in(error, model))
    if not parts:
        return None
    name, part = parts[-1]
    place = f'{name or "the model"} ({type(part).__name__})'
    for attribute, remedy in _REMEDIES.items() if with_remedy else ():
        for name, part in reversed(parts):
            if vars(part).get(attribute) in (False, -1):
                return f"{place}. The toolbox's own remedy is in {name}: {remedy}"
    return place


def _parts_in(error: Exception, model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Modules, and the plain objects that they hold, such as assigners."""
    names = {id(module): name for name, module in model.named_modules()}
    for frame in frames_of(error):
        part = frame.f_locals.get('self')
        if id(part) in names and hasattr(part, '__dict__'):
            yield names[id(part)], part
            for attribute, value in vars(part).items():
                names.setdefault(id(value), f'{names[id(part)]}.{attribute}'.lstrip('.'))
