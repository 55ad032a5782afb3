"""The guarded run of one model and its optimizer, in a user's loop or in another trainer's."""

from __future__ import annotations

import logging
import sys
from contextlib import contextmanager
from multiprocessing import util
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmoom.distributed.group import current_peers
from mmoom.divergence.rewinds import Logs
from mmoom.events.journal import Journal
from mmoom.guarded_run import GuardedRun, Trainer
from mmoom.integrations.pytorch.batch import Arguments
from mmoom.integrations.pytorch.settings import Settings
from mmoom.memory.process import trim_forked_workers

_LAST_JOURNALS: WeakValueDictionary[Path, Journal] = WeakValueDictionary()  # by their folders


class Session:
    """All ranks build it together. `model` is in its DDP wrapper, if it has one."""

    def __init__(
        self,
        settings: Settings,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: Any,
        roots: Callable[[], Mapping[str, Any]],
    ) -> None:
        peers = current_peers()
        folder = None if settings.log_dir is None else Path(settings.log_dir) / 'mmoom'
        self.journal = Journal(logging.getLogger('mmoom'), folder, peers.rank, has_config=False)
        self.logs = Logs()
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        trainer = Trainer(inner, model, optimizer, self.journal, peers, roots, scaler=scaler)
        trainer.averages, trainer.logs = [] if settings.ema is None else [settings.ema], self.logs
        self.run = GuardedRun(trainer, settings.options())
        assert self.run.step is not None
        self.step, self.context = self.run.step, self.run.step.context
        self.may_split = True
        trim_forked_workers()
        if folder is not None:
            _record_end_of(self, self.journal, folder.absolute())

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """Surrounds all the work on one batch."""
        if not self.journal.is_running:
            self.journal.note_start()
        try:
            with self.journal.recording_stops():
                self.journal.iteration += 1
                self.run.before_step()
                yield
        except BaseException as error:
            self.journal.note_end(error)  # unless the loop goes on
            raise

    def batch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        batch = Arguments(args, kwargs, self.may_split)
        # After one batch with an unknown layout, stop splitting: later ones could be misread.
        self.may_split = batch.has_known_shapes
        return batch

    def state_dict(self) -> dict[str, Any]:
        return dict(self.step.state_dict(), iteration=self.journal.iteration)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step.load_state_dict(state)
        self.journal.iteration = state.get('iteration', 0)

    def close(self, error: BaseException | None) -> None:
        if self.journal.is_running:
            self.journal.note_end(error)
        self.run.close()


def _record_end_of(session: Session, journal: Journal, folder: Path) -> None:
    """A loop may not say how it ended. Then its session's own end stands in, or the next's start.

    Unlike `atexit`, this finalizer also runs in a process that `multiprocessing` started.
    """
    if (earlier := _LAST_JOURNALS.get(folder)) is not None:
        _end(earlier, id(_last_uncaught()))
    _LAST_JOURNALS[folder] = journal
    util.Finalize(session, _end, (journal, id(_last_uncaught())), exitpriority=0)


def _end(journal: Journal, earlier_error: int) -> None:
    if journal.is_running and journal.has_file():  # a folder that was removed stays so
        # A notebook keeps its last error, also one from before the session.
        uncaught = None if id(_last_uncaught()) == earlier_error else _last_uncaught()
        error = (sys.exc_info()[1] or uncaught) if util.is_exiting() else None
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        journal.note_end(None if is_clean_exit else error, is_seen=False)


def _last_uncaught() -> BaseException | None:
    return getattr(sys, 'last_value', None)
