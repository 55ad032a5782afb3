"""Save a checkpoint in the middle of a run."""

from __future__ import annotations

from pathlib import Path

from mmengine.runner import EpochBasedTrainLoop, Runner


def save_rescue_checkpoint(runner: Runner, filename: str) -> str:
    """Save the state from before iteration `runner.iter`, and return the path."""
    runner.save_checkpoint(runner.work_dir, filename, by_epoch=False)
    return str(Path(runner.work_dir) / filename)
