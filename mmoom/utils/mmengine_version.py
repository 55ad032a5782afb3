"""Is there an mmengine that the hooks can use? pip doesn't check, since it has several names."""

from __future__ import annotations

from importlib.util import find_spec

_OLDEST = '0.7.3'
_INSTALL = 'Run `pip install -U mmengine`, or use its fork onedl-mmengine.'


def lack_of_mmengine() -> str | None:
    """What is missing, as the rest of a sentence, or None if nothing is."""
    if find_spec('mmengine') is None:
        return f'needs mmengine, which is not installed. {_INSTALL}'
    from mmengine import __version__, digit_version

    if digit_version(__version__) < digit_version(_OLDEST):
        return f'needs mmengine {_OLDEST} or later, not {__version__}. {_INSTALL}'
    return None
