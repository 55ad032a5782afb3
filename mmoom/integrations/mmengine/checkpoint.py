"""Save a checkpoint in the middle of a run, so that resuming from it misses no batch.

Without ResumeHook, the epoch loop can only resume at the start of an epoch. So after
`remember_epoch_start`, a checkpoint holds the current weights with the counters and the schedule
of the epoch's start.
"""

from __future__ import annotations

import copy
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator
from weakref import WeakKeyDictionary

from mmengine.runner import EpochBasedTrainLoop, Runner

from mmoom.integrations.mmengine.checkpoint_files import Pointer
from mmoom.integrations.mmengine.runner import schedulers_of, wrappers_of
from mmoom.utils.files import PARTIAL, written_whole
from mmoom.utils.patching import patched
from mmoom.utils.tensors import bytes_of


class _Schedule:
    """The schedulers' state at one moment, and the optimizer settings that they had written."""

    def __init__(self, runner: Runner) -> None:
        self.epoch, self.iter = runner.epoch, runner.iter
        schedulers = schedulers_of(runner)
        self._states = [(one, copy.deepcopy(one.state_dict())) for one in schedulers]
        # Schedulers compute each value from the previous one. Momentum schedulers write `betas`.
        self._settings = [
            (group, name, copy.copy(group[name]))
            for one in schedulers
            for group in one.optimizer.param_groups
            for name in (one.param_name, 'betas')
            if name in group
        ]

    def apply(self) -> None:
        for scheduler, state in self._states:
            scheduler.load_state_dict(copy.deepcopy(state))
        for group, name, value in self._settings:
            group[name] = value


# Weak keys suffice: schedulers refer to the optimizer, not to the runner.
_EPOCH_STARTS: WeakKeyDictionary[Runner, _Schedule] = WeakKeyDictionary()


def remember_epoch_start(runner: Runner) -> None:
    if isinstance(runner.train_loop, EpochBasedTrainLoop):
        _EPOCH_STARTS[runner] = _Schedule(runner)


def save_rescue_checkpoint(runner: Runner, filename: str, *, for_resume: bool = False) -> str:
    """Save the state from before iteration `runner.iter`, and return the path.

    Every rank must call it. With `for_resume`, a bare `--resume` picks this file until the next
    regular checkpoint. Use it only for healthy weights, not for weights that may have diverged.
    """
    path = Path(runner.work_dir) / filename
    if runner.rank != 0:
        # A sharded optimizer gathers its state here, and rank 0 would wait for ever.
        runner.optim_wrapper.state_dict()
        return str(path)
    with written_whole(path) as partial, _rewound(runner) as iteration, _saving_as_iteration(
        runner, iteration
    ):
        runner.save_checkpoint(str(partial.parent), partial.name)
    if for_resume:
        Pointer(runner.work_dir).write(path)
    return str(path)


def is_rescue_name(name: object) -> bool:
    """Is it the name under which `save_rescue_checkpoint` asks the Runner to save?"""
    return str(name).endswith(PARTIAL)


class RescueCheckpoints:
    """A Runner's `Checkpoints`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # The weights, their EMA and two Adam moments. Each is copied to the host, then serialised.
        self.size = bytes_of(list(runner.model.parameters())) * 4 * 2

    def save(self, filename: str, *, for_resume: bool = False) -> str:
        return save_rescue_checkpoint(self._runner, filename, for_resume=for_resume)

    def holds_gradients(self) -> bool:
        """Between steps, `should_update` tells whether the last step made an update."""
        wrappers = wrappers_of(self._runner)
        return not all(one.should_update() for one in wrappers if hasattr(one, 'should_update'))


@contextmanager
def _rewound(runner: Runner) -> Iterator[int]:
    """Set the schedulers to the iteration where the run will resume, and yield that iteration."""
    start = _EPOCH_STARTS.get(runner)
    if start is None or start.epoch != runner.epoch:
        yield runner.iter
        return
    now = _Schedule(runner)
    start.apply()
    try:
        yield start.iter
    finally:
        now.apply()


def _saving_as_iteration(runner: Runner, iteration: int) -> Any:
    """mmengine counts the current step as done, and 0.7.3 ignores a correction in `meta`."""
    call_hook = runner.call_hook

    def correct_and_call(stage: str, **arguments: Any) -> None:
        if stage == 'before_save_checkpoint':
            arguments['checkpoint']['meta'].update(epoch=runner.epoch, iter=iteration)
        call_hook(stage, **arguments)

    return patched(runner, 'call_hook', correct_and_call)
