"""Between a Runner's steps, agree with the other ranks on saving, stopping and restarting."""

from __future__ import annotations

import logging
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Callable, NoReturn, Sequence

from mmengine.runner import Runner

from mmoom.events.journal import Journal
from mmoom.integrations.mmengine.resume.catch_up import CatchUp
from mmoom.integrations.mmengine.resume.checkpoints import ExactCheckpoints
from mmoom.integrations.mmengine.resume.loaders import RunnerLoaders
from mmoom.integrations.mmengine.resume.progress import STEP, Progress
from mmoom.integrations.mmengine.resume.start import Start
from mmoom.integrations.mmengine.resume.state import RunnerState, Stored
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.integrations.mmengine.validation import record_failed_validation
from mmoom.memory.allocation_errors import is_out_of_memory
from mmoom.resume import restarts
from mmoom.resume.batches import Batches, Listener
from mmoom.resume.options import ResumeOptions
from mmoom.resume.private import ignoring_dead_workers
from mmoom.resume.sample_names import name_of_sample
from mmoom.resume.signals import Interrupted, Signals
from mmoom.resume.step_marker import StepMarker
from mmoom.resume.watchdog import Watchdog
from mmoom.resume.worker_deaths import Unreplaceable, WorkerDeaths
from mmoom.resume.workers import Activity
from mmoom.rollback.forward_state import RandomState
from mmoom.utils.text import listed


class Supervisor(Listener):
    """Lasts from `before_train` until the training ends. All ranks build it together."""

    def __init__(
        self, runner: Runner, options: ResumeOptions, start: Start, cleanup: ExitStack
    ) -> None:
        self._runner, self._options, self._start = runner, options, start
        self._cleanup = cleanup = cleanup.enter_context(ExitStack())  # `take_up` adds to it later
        self._peers, journal = peers_of(runner), journal_of(runner)
        self._worker_deaths = WorkerDeaths()
        self._leak: str | None = None  # the path of what leaks, once memory is about to run out
        self._is_fetching = False
        self._loaders = RunnerLoaders(runner, self, cleanup)
        self._progress = Progress(runner, self, cleanup)
        self._state = RunnerState(runner, self._progress, self._loaders)
        self.checkpoints = ExactCheckpoints(
            runner, self._progress, self._state, start.record, options.interval, cleanup
        )
        self._signals = Signals(
            options.deadline, self.checkpoints.bytes_being_written, self._before_forced_exit
        )
        cleanup.callback(lambda: self._signals.close(has_failed=sys.exc_info()[1] is not None))
        cleanup.enter_context(ignoring_dead_workers(lambda: bool(self._signals.received)))
        folder = Path(runner.log_dir) / 'mmoom'
        self._watchdog = Watchdog(Journal(runner.logger, folder, runner.rank), self._peers.size > 1)
        cleanup.callback(self._watchdog.close)
        self._marker: StepMarker | None = None
        with journal.optional('note the step in progress'):
            self._marker = marker = StepMarker(folder, runner.rank)
            cleanup.callback(lambda: marker.close(_fatal_text(sys.exc_info()[1])))

    def take_up(self, data: Any, after_restoring: Callable[[bool], None]) -> None:
        """`data` is what the loaded checkpoint has, if any.

        `after_restoring` is told whether an accumulation window has gradients again.
        """
        runner, start, stored = self._runner, self._start, None
        with journal_of(runner).optional("read the checkpoint's state for an exact resume"):
            stored = None if data is None else Stored.of(data)
        if stored is not None and stored.by_epoch == self._progress.by_epoch:

            def restore() -> Batches | None:
                differences = ['its state could not be restored whole']
                with journal_of(runner).optional('restore the state for an exact resume'):
                    differences = self._state.restore(stored)
                if start.was_loaded_before:
                    differences.append('train() built the schedulers and the EMA after the loading')
                stored.ranks = []
                after_restoring(self._state.has_restored_gradients)
                self._record_resume(stored.place.iteration, differences)
                self.checkpoints.write_record()
                return self._loaders.running

            CatchUp(runner, self._progress, stored, restore, self._cleanup)
            self.checkpoints.restarts = stored.restarts * start.is_restart
            self.checkpoints.note_resume(start.checkpoint, stored.place)
            return
        if runner.iter and start.is_first_of_runner:
            self._record_resume(runner.iter, ['the checkpoint has no state from ResumeHook'])
        elif start.continues is not None:
            message = 'the last process left no checkpoint, so the run starts from its beginning.'
            journal_of(runner).record('resume', 'start_over', message, continues=start.continues)
        # Only after that event, or a kill could break the chain of processes that a report follows.
        self.checkpoints.write_record()

    def restart_soon(self, leak: str) -> None:
        """All ranks call it together, before memory runs out."""
        self._leak = leak

    def reach(self, place: str) -> None:
        self._watchdog.reach(place)
        self._watchdog.journal.iteration = self._progress.place.iteration + 1
        if place == STEP:
            self._mark(0)
        if place == 'before_val_iter' and self._signals.received and self._progress.is_validating:
            raise Interrupted  # the user's code has caught the first one

    def start_epoch(self, call_hooks: Callable[[], None]) -> None:
        with self._state.objects.watching_epoch_start():
            call_hooks()
        self._loaders.follow()

    def run_step(self, run_iter: Callable[[], Any]) -> Any:
        if not self._is_fetching:
            self._begin_step(None)
        self._is_fetching = False
        result = run_iter()
        self._between_steps()
        return result

    def run_validation(self, run: Callable[[], Any]) -> Any:
        """It is saved first, since the state from before it can't be had later."""
        self._vote('before a validation')
        is_saved = self._save()
        try:
            with self._signals.interrupting():
                return run()
        except Interrupted:
            pass
        except Exception as error:
            if is_saved and (path := self.checkpoints.latest()):
                record_failed_validation(self._runner, error, path)
            raise
        self._end_for(self._signals.received, is_saved, ' during validation')

    def before_batch(self, batches: Batches) -> None:
        self._watchdog.reach(
            ('loading', self._progress.is_validating, not batches.next_number), batches
        )
        self._worker_deaths.note_batch(batches)
        if self._progress.is_between_steps:
            self._is_fetching = True
            self._begin_step(batches)

    def after_last_batch(self) -> None:
        self._watchdog.reach(('after the last batch', self._progress.is_validating))

    def while_waiting(self) -> None:
        """Other ranks have begun this step, so they could neither vote nor save."""
        if self._signals.received and self._is_fetching and self._peers.size == 1:
            self._mark(0)
            self._stop(self._signals.received, ' while it waited for the loader')

    def replaces_workers(self, batches: Batches, deaths: Sequence[Activity]) -> bool:
        if self._signals.received:  # they got the signal too
            self.while_waiting()
            return True
        is_validating = self._progress.is_validating
        journal = journal_of(self._runner, 'val' if is_validating else 'train', batches.next_number)
        try:
            self._worker_deaths.handle(journal, batches, deaths, self._is_fetching)
        except Unreplaceable as error:
            message = str(error)
            if self._is_fetching and self._peers.size == 1 and self.checkpoints.save_own():
                message += f'\n--resume goes on from {self.checkpoints.latest()}.'
            raise journal_of(self._runner, journal.phase).stop('worker', message) from None
        return True

    def _begin_step(self, batches: Batches | None) -> None:
        iteration = self._progress.place.iteration + 1
        self._loaders.running = batches
        self._state.rng_before_batch = RandomState(self._state.device)
        self._mark(iteration)
        if self._peers.rank in self._start.record.left_out.get(str(iteration), ()):
            self._leave_out(batches, iteration)

    def _leave_out(self, batches: Batches | None, iteration: int) -> None:
        journal, level = journal_of(self._runner), logging.ERROR
        message = f'the process died in iteration {iteration} each time. '
        if batches is not None:
            indices = batches.indices_of(batches.next_number)
            names = [name_of_sample(batches.dataset, index) for index in indices]
            if batches.replace(batches.next_number, range(len(indices))):
                message += f'Other samples take the place of its batch: {listed(names)}.'
                journal.record('process', 'leave_out', message, level, names=names[:100])
                return
        journal.say(f"{message}Its batch can't be left out, since it has no indices.", level)

    def _between_steps(self) -> None:
        checkpoints, done = self.checkpoints, self._progress.place.iteration
        # A gradient for each rank would make the file large, so the clock waits for an update.
        is_due = checkpoints.clock.is_due() and not checkpoints.holds_gradients()
        is_due_anywhere = self._vote('after a step', is_due)
        if done == self._runner.max_iters:
            return
        if self._leak is not None:
            self._outlive_leak(self._leak)
        elif is_due_anywhere or done + 1 == self._start.record.died_at:
            self._save()

    def _vote(self, place: str, is_due: bool = False) -> bool:
        """Stop if any rank has got a signal. Return whether a save is due on any."""
        self._watchdog.reach(f'voting {place}')
        number, is_due_anywhere = self._peers.highest(self._signals.received, is_due)
        if number:
            self._stop(number)
        return bool(is_due_anywhere)

    def _record_resume(self, iteration: int, own_differences: list[str]) -> None:
        everyones = self._peers.gather(own_differences)
        differences = list(dict.fromkeys(one for some in everyones for one in some))
        journal, start = journal_of(self._runner), self._start
        journal.iteration = iteration + 1
        details: dict[str, Any] = dict(checkpoint=start.checkpoint, continues=start.continues)
        message = f'the run goes on after iteration {iteration}'
        if differences:
            message += '. Its weights may differ from those of one that never stopped: '
            message += f'{"; ".join(differences[:8])}.'
            journal.record('resume', 'inexact', message, differences=differences[:100], **details)
        else:
            message += ', exactly as if it had not stopped.'
            journal.record('resume', 'exact', message, logging.INFO, **details)

    def _save(self, leak: str = '') -> bool:
        self._watchdog.reach('saving')
        return self.checkpoints.save_own(leak)

    def _stop(self, number: int, when: str = '') -> NoReturn:
        self._end_for(number, self._save(), when)

    def _end_for(self, number: int, is_saved: bool, when: str) -> NoReturn:
        journal, name, path = journal_of(self._runner), _name_of(number), self.checkpoints.latest()
        journal.iteration = self._progress.place.iteration
        message = f'The run got {name}{when}, and stops after iteration {journal.iteration}. '
        if is_saved:
            message += f'The training up to there is in {path}, and --resume goes on from it.'
        else:
            message += "That couldn't be saved." + f' --resume goes on from {path}.' * bool(path)
        journal.record('signal', 'stop', message, signal=name, checkpoint=path, saved=is_saved)
        raise self._signals.answer(number)

    def _outlive_leak(self, leak: str) -> None:
        checkpoints, self._leak = self.checkpoints, None
        obstacle = restarts.obstacle_to_restart(self._start.is_first_in_process)
        if checkpoints.restarts >= self._options.max_restarts:
            obstacle = f'max_restarts={self._options.max_restarts} allows no more'
        obstacle = next(filter(None, self._peers.gather(obstacle)), None)
        checkpoints.restarts += obstacle is None
        if not self._save(leak or 'unknown'):
            return
        journal, path = journal_of(self._runner), str(checkpoints.latest())
        journal.iteration = self._progress.place.iteration
        if obstacle is not None:
            message = f"Saved {path} to resume from. The process can't restart itself: {obstacle}."
            journal.record('leak', 'checkpoint', message, checkpoint=path)
            return
        how = 'exits, so that its launcher restarts it' if restarts.has_launcher() else 'restarts'
        message = f'Saved {path}. To free the leaked memory, the process {how}.'
        journal.record('leak', 'restart', message, checkpoint=path, restarts=checkpoints.restarts)
        ending = SystemExit(restarts.RESTART_STATUS)
        if restarts.has_launcher():
            raise ending
        journal.note_end(ending)
        with suppress(Exception):
            self._runner.visualizer.close()
        self._cleanup.close()
        restarts.run_again(path)

    def _mark(self, iteration: int) -> None:
        if self._marker is not None:
            self._marker.mark(iteration)

    def _before_forced_exit(self, number: int) -> None:
        if self._marker is not None:
            self._marker.remove()
        journal, name, path = self._watchdog.journal, _name_of(number), self.checkpoints.latest()
        message = (
            f'The run got {name}, and ends now without saving. It is {self._watchdog.account()}'
            + f' --resume goes on from {path}.' * bool(path)
        )
        journal.record('signal', 'stop', message, logging.ERROR, signal=name, saved=False)
        journal.note_end(SystemExit(128 + number))


def _name_of(number: int) -> str:
    return signal.Signals(number).name + ' (Ctrl-C)' * (number == signal.SIGINT)


def _fatal_text(error: BaseException | None) -> str:
    """After such an error CUDA refuses all work, so it is as deadly as a crash."""
    while error is not None:
        if 'CUDA error' in str(error) and not is_out_of_memory(error):
            return str(error).strip().partition('\n')[0]
        error = error.__cause__
    return ''
