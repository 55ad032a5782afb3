"""Before a Runner loads anything: choose its checkpoint, and learn how the last process ended."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from weakref import WeakSet

from mmengine.runner import Runner

from mmoom.integrations.mmengine.checkpoint_files import Pointer
from mmoom.integrations.mmengine.private import ask_to_resume, resume_request
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.resume import restarts
from mmoom.resume.run_record import RunRecord, damage_of, identity_of
from mmoom.resume.step_marker import death_in
from mmoom.utils.text import listed

_RUNS_IN_THIS_PROCESS = count()
_HAVE_TRAINED: WeakSet[Runner] = WeakSet()


@dataclass
class Start:
    """continues: the log folder of the run's last process, if it had one.

    is_restart: a launcher or mmoom has started this process, and not the user.
    was_loaded_before: the user's code has loaded the checkpoint, before it called `train`.
    """

    record: RunRecord
    checkpoint: str | None
    continues: str | None
    is_restart: bool
    is_first_in_process: bool = True
    is_first_of_runner: bool = True
    was_loaded_before: bool = False
    note: str = ''  # about a damaged checkpoint


def may_resume(runner: Runner) -> bool:
    request, record = resume_request(runner), RunRecord.read(runner.work_dir)
    is_wanted = request.is_made or (record is not None and restarts.is_restart_by(record.launchers))
    return restarts.is_own_restart() or (is_wanted and bool(request.file or _latest(runner)))


def prepare_start(runner: Runner) -> Start:
    """All ranks call it together. Rank 0 has written the files, so it chooses."""
    peers, journal = peers_of(runner), journal_of(runner)
    number, own_restart = next(_RUNS_IN_THIS_PROCESS), restarts.take_own_restart()
    record = peers.gather(None if peers.rank else RunRecord.read(runner.work_dir))[0]
    # One script may train several runs in one folder.
    launchers = record.launchers if record and record.run_in_script == number else []
    everyones = peers.gather((restarts.names_of_launcher(), restarts.is_restart_by(launchers)))
    is_restart = own_restart is not None or any(says_so for _, says_so in everyones)
    start = None if peers.rank else _choose(runner, record, is_restart, own_restart)
    start = peers.gather(start)[0]
    assert start is not None
    if start.note and start.checkpoint is None:
        raise journal.stop('resume', start.note)
    if start.note:
        journal.record('checkpoint', 'fall_back', start.note, checkpoint=start.checkpoint)
    if start.checkpoint is not None:
        ask_to_resume(runner, start.checkpoint)
    start.was_loaded_before = not resume_request(runner).is_open
    start.is_first_in_process, start.is_first_of_runner = not number, runner not in _HAVE_TRAINED
    _HAVE_TRAINED.add(runner)
    if start.continues is not None:
        _note_deaths(runner, start.record, Path(runner.work_dir, start.continues, 'mmoom'))
    start.record.launchers = sorted({name for names, _ in everyones for name in names})
    start.record.run_in_script = number
    start.record.log_folder = os.path.relpath(runner.log_dir, runner.work_dir)
    return start


def _choose(
    runner: Runner, record: RunRecord | None, is_restart: bool, own_restart: str | None
) -> Start:
    request, latest = resume_request(runner), _latest(runner)
    is_asked = request.is_made and request.is_open
    newest, named = own_restart, request.file if is_asked else None
    if newest is None and record and is_restart and identity_of(latest) != record.earlier_runs_file:
        newest = latest
    if newest is None and is_asked and not named:
        newest = latest
    if record is None or not (is_restart or (is_asked and named in (None, *record.checkpoints))):
        record = RunRecord(earlier_runs_file=identity_of(latest))
    elif named in record.checkpoints and newest is None and named != latest:
        # The user has gone back, and a restart must not take a file from after that.
        del record.checkpoints[record.checkpoints.index(named) + 1 :]
        record.earlier_runs_file = identity_of(latest)
    start = Start(record, newest or named, record.log_folder or None, is_restart)
    if newest in record.lack_state:  # as with CheckpointHook's save_optimizer=False
        complete = [one for one in record.checkpoints if one not in record.lack_state]
        newest = next((one for one in complete[::-1] if os.path.exists(one)), newest)
    if newest is not None:
        start.checkpoint = newest = _after_a_move(newest, runner.work_dir)
        if damage := damage_of(newest):
            _fall_back(start, newest, damage)
    return start


def _after_a_move(checkpoint: str, work_dir: str) -> str:
    """`last_checkpoint` has the path that the work folder had when it was written."""
    moved = os.path.join(work_dir, os.path.basename(checkpoint))
    is_lost = '://' not in checkpoint and not os.path.isdir(os.path.dirname(checkpoint))
    return moved if is_lost and os.path.exists(moved) else checkpoint


def _fall_back(start: Start, newest: str, damage: str) -> None:
    """Only the record shows which files are this run's: a folder may hold an earlier run's too."""
    earlier = (one for one in start.record.checkpoints[::-1] if one != newest)
    start.checkpoint = next((one for one in earlier if damage_of(one) is None), None)
    start.note = f'The newest checkpoint, {newest}, {damage}. '
    if start.checkpoint is not None:
        start.note += f'The run goes on from the one before it, {start.checkpoint}.'
        return
    beside = sorted(Path(newest).parent.glob('*.pth'), key=os.path.getmtime, reverse=True)
    whole = [one.name for one in beside[:5] if damage_of(str(one)) is None]
    start.note += 'No earlier one of this run is known. '
    start.note += f'These beside it are whole: {listed(whole)}. ' * bool(whole)
    start.note += 'Name a checkpoint with --resume FILE, or start without --resume.'


def _note_deaths(runner: Runner, record: RunRecord, folder: Path) -> None:
    deaths = peers_of(runner).gather(death_in(folder, runner.rank))
    was_left_out = dict(record.left_out)
    record.note_deaths(deaths)
    if not any(deaths):
        return
    ranks = [rank for rank, death in enumerate(deaths) if death and death.crash]
    crash = ranks and deaths[ranks[0]]
    who = f'rank {ranks[0]}' if ranks and len(deaths) > 1 else 'it'
    how = f'{who} crashed ({crash.crash})' if crash else 'it was killed'
    message = f'the last process died in iteration {record.died_at}: {how}.'
    if str(record.died_at) in was_left_out:
        message += ' It had other samples than before, so the batch may not be the cause.'
    journal = journal_of(runner)
    journal.iteration = record.died_at
    journal.record('process', 'died', message, logging.WARNING, times=record.deaths)


def _latest(runner: Runner) -> str | None:
    return Pointer(runner.work_dir).read()
