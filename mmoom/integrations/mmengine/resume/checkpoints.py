"""Put the state in a Runner's checkpoints, and keep one of mmoom's own between them."""

from __future__ import annotations

import copy
import functools
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Callable

from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from mmoom.integrations.mmengine.checkpoint import RescueCheckpoints
from mmoom.integrations.mmengine.checkpoint_files import Pointer
from mmoom.integrations.mmengine.model_state import unwrapped
from mmoom.integrations.mmengine.private import SAVE_BEST, SAVE_REGULAR
from mmoom.integrations.mmengine.resume.progress import Place, Progress
from mmoom.integrations.mmengine.resume.state import KEY, RunnerState, Stored
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.resume.clock import Clock
from mmoom.resume.run_record import RunRecord
from mmoom.utils.files import PARTIAL
from mmoom.utils.patching import patched, wrapped_method

NAME = 'mmoom_resume.pth'
_NOT_COLLECTED: Any = object()


class ExactCheckpoints(RescueCheckpoints):
    """`saved_at` is the place of the checkpoint that --resume would take, as rank 0 knows it."""

    def __init__(
        self,
        runner: Runner,
        progress: Progress,
        state: RunnerState,
        record: RunRecord,
        interval: float | None,
        cleanup: ExitStack,
    ) -> None:
        super().__init__(runner)
        self.clock = Clock(self.size // 2, interval)
        self.saved_at: Place | None = None
        self.restarts = 0
        self._progress, self._state, self._record = progress, state, record
        self._peers, self._pointer = peers_of(runner), Pointer(runner.work_dir)
        self._path = str(Path(runner.work_dir) / NAME)
        self._collected: Stored | None = _NOT_COLLECTED
        self._has_attached = False
        for hook in runner.hooks:
            for name in (SAVE_REGULAR, SAVE_BEST) if isinstance(hook, CheckpointHook) else ():
                around = functools.partial(self._save_for_hook, hook, name)
                cleanup.enter_context(wrapped_method(hook, name, around))

    def attach_to(self, checkpoint: dict[str, Any]) -> None:
        """Other code may save on rank 0 alone, so the other ranks can't be asked here."""
        if 'optimizer' not in checkpoint or not self._progress.is_storable:
            return
        stored = self._collected
        if stored is _NOT_COLLECTED:
            stored = self._state.collect() if self._peers.size == 1 else None
        if stored is not None:
            stored.restarts, self._has_attached = self.restarts, True
            checkpoint[KEY] = stored.as_data()

    def save(self, filename: str, *, for_resume: bool = False, leak: str = '') -> str:
        with patched(self, '_collected', self._state.collect(leak=leak)):
            return super().save(filename, for_resume=for_resume)

    def save_own(self, leak: str = '') -> bool:
        """All ranks call it together. Return whether --resume now goes on from here."""
        journal, start = journal_of(self._runner), time.monotonic()
        is_saved = self._peers.rank == 0 and self.saved_at == self._progress.place and not leak
        is_spoiled, has_failed = False, True
        with journal.optional('check the weights before saving'):
            model = unwrapped(self._runner.model)
            is_spoiled = not is_saved and bool(non_finite_weights(model, self._state.device))
        is_saved_already, is_spoiled_anywhere = self._peers.highest(is_saved, is_spoiled)
        if is_saved_already:
            return True
        with journal.optional(f'save {NAME}'):
            if is_spoiled_anywhere:
                raise ValueError('the weights are not finite, so the last checkpoint stays')
            self.save(NAME, for_resume=True, leak=leak)
            self._note_saved(is_exact=True)
            has_failed = False
        # This also waits for rank 0 to save: the launcher kills it once a rank exits.
        has_failed = bool(self._peers.highest(has_failed)[0])
        self.clock.note_save(time.monotonic() - start)
        return not has_failed

    def note_resume(self, checkpoint: str | None, place: Place) -> None:
        self.saved_at = place if checkpoint and self._pointer.names(checkpoint) else None

    def latest(self) -> str | None:
        return self._pointer.read()

    def bytes_being_written(self) -> int:
        with suppress(OSError):
            return sum(one.stat().st_size for one in self._pointer.path.parent.glob(f'*{PARTIAL}'))
        return 0

    def remove_own(self, even_if_last: bool = False) -> None:
        """`last_checkpoint` goes back to what it would be without this file."""
        if self._peers.rank != 0 or self._path not in self._record.checkpoints:
            return
        with journal_of(self._runner).optional(f'remove {NAME}'):
            if self._pointer.names(self._path):
                others = [one for one in self._record.checkpoints if one != self._path]
                if whole := [one for one in others if '://' in one or Path(one).exists()]:
                    self._pointer.write(whole[-1])
                elif even_if_last:
                    self._pointer.path.unlink()
                else:
                    return
                self.saved_at = None
            Path(self._path).unlink(missing_ok=True)

    def write_record(self) -> None:
        if self._peers.rank == 0:
            with journal_of(self._runner).optional("write the run's record"):
                self._record.write(self._runner.work_dir)

    def _save_for_hook(
        self, hook: CheckpointHook, name: str, save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """Every rank comes here, but only rank 0 comes to `before_save_checkpoint`."""
        is_best = name == SAVE_BEST
        is_wanted = hook.save_optimizer and self._progress.is_storable
        is_wanted = is_wanted and (not is_best or bool(hook.save_best))
        before, self._has_attached = self._pointer.read(), False
        self._progress.follower.reach(name)
        with patched(self, '_collected', self._state.collect(hook) if is_wanted else None):
            save(*args, **kwargs)
        self._peers.highest(0)  # so that the others' wait for rank 0 isn't taken for a slow step
        if self._has_attached or before != self._pointer.read():
            self._note_saved(self._has_attached)
        if is_wanted and not is_best:
            self.clock.postpone()

    def _note_saved(self, is_exact: bool) -> None:
        self.saved_at = copy.copy(self._progress.place) if is_exact else None
        if self._peers.rank == 0 and (path := self._pointer.read()):
            self._record.note_checkpoint(path, is_exact)
            self.write_record()
