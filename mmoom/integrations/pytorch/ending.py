"""Record how a hand-written loop ended. It doesn't say so, so its Guard's own end stands in."""

from __future__ import annotations

import sys
from multiprocessing import util

from mmoom.events.journal import Journal


def record_end_of(guard: object, journal: Journal) -> None:
    """Unlike `atexit`, this finalizer also runs in a process that `multiprocessing` started."""
    util.Finalize(guard, _end, (journal, id(_last_uncaught())), exitpriority=0)


def _end(journal: Journal, earlier_error: int) -> None:
    if journal.is_running and journal.has_file():  # a folder that was removed stays so
        # A notebook keeps its last error, also one from before the Guard.
        uncaught = None if id(_last_uncaught()) == earlier_error else _last_uncaught()
        error = (sys.exc_info()[1] or uncaught) if util.is_exiting() else None
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        journal.note_end(None if is_clean_exit else error, is_seen=False)


def _last_uncaught() -> BaseException | None:
    return getattr(sys, 'last_value', None)
