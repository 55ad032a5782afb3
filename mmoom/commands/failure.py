"""An unexpected error in one line, for commands that show no traceback."""

from __future__ import annotations

import traceback


def describe_error(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f'{type(error).__name__}: {error} (at {place.filename}:{place.lineno})'
