"""Failures that can be recognised by the text of their message, one module for each kind."""

from mmoom.diagnose.signatures import (
    data,
    memory,
    non_finite,
    own,
    process,
    resuming,
    signals,
    workers,
)

SIGNATURES = (
    *own.SIGNATURES,
    *non_finite.SIGNATURES,
    *data.SIGNATURES,
    *memory.SIGNATURES,
    *process.SIGNATURES,
    *resuming.SIGNATURES,
    *signals.SIGNATURES,
    *workers.SIGNATURES,
)
