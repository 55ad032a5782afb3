"""Signals from a terminal, a launcher or a scheduler."""

from __future__ import annotations

import functools
import re

from mmoom.diagnose.remedies import SAVE_ON_A_SIGNAL
from mmoom.diagnose.signatures.base import Rank, Signature
from mmoom.diagnose.text import Pattern

_GO_ON = 'Go on from the last checkpoint with --resume.'
# Unlike SIGTERM, these never follow from the job's own error.
_from_outside = functools.partial(Signature, Rank.VAGUE, 'not-memory', certain=True)


def _wordings(number: int, name: str) -> tuple[str, ...]:
    """torchrun also lists the ranks that it ended itself, so only its root cause counts."""
    return (
        f'got signal: {number}',
        f'Received {number} death signal',
        f'Received Signals.{name} death signal',
        f'failed (exitcode: -{number})',
        f'first observed failure ... exitcode: -{number}',
        f'died with <Signals.{name}',
        f'terminated with signal {name}',
    )


SIGNATURES = (
    _from_outside(
        "The scheduler ended the job at the job's time limit.",
        ('Ask for more time, or resume from the last checkpoint.', SAVE_ON_A_SIGNAL),
        'DUE TO TIME LIMIT',
        'job killed: walltime',
        'TERM_RUNLIMIT',
    ),
    _from_outside(
        "The scheduler took the job's machine away.",
        (SAVE_ON_A_SIGNAL, _GO_ON),
        'DUE TO PREEMPTION',
        'DUE TO JOB REQUEUE',
        'DUE TO NODE FAILURE',
    ),
    _from_outside(
        'The run got SIGHUP, as when its terminal or SSH connection closes. torchrun ends on it '
        'even under nohup.',
        ('Start it in tmux or screen, or with setsid.', _GO_ON, SAVE_ON_A_SIGNAL),
        *_wordings(1, 'SIGHUP'),
        'closing signal SIGHUP',
        'killed by signal: Hangup',
    ),
    Signature(
        Rank.SIGNAL,
        'not-memory',
        'The run got SIGTERM: a scheduler, a shutdown or a person ended it.',
        (
            "Ask the scheduler why, as with `sacct -j JOB`. On several machines, read the others' "
            'logs: a failure on one ends them all.',
            _GO_ON,
            SAVE_ON_A_SIGNAL,
        ),
        *_wordings(15, 'SIGTERM'),
        'killed by signal: Terminated',
        'exit code 143',
        'exit code: 143',
        'with code 143',
        'slurmstepd ... CANCELLED AT',
        Pattern(re.compile(r'(?m)(?:^|: )Terminated\s*$'), (b'terminated',)),
    ),
    Signature(
        Rank.SIGNAL,
        'not-memory',
        'The run got SIGUSR1, which a scheduler sends as a warning, and nothing handled it.',
        (SAVE_ON_A_SIGNAL, _GO_ON),
        'User defined signal 1',
        *_wordings(10, 'SIGUSR1'),
    ),
    Signature(
        Rank.SIGNAL,
        'not-memory',
        'Ctrl-C ended the run.',
        (_GO_ON, SAVE_ON_A_SIGNAL),
        *_wordings(2, 'SIGINT'),
    ),
)
