"""Before a Runner loads anything: choose its checkpoint, and learn how the last process ended."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mmengine.runner import Runner

from mmoom.integrations.mmengine.checkpoint_files import Pointer
from mmoom.integrations.mmengine.private import ask_to_resume, resume_request
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.resume import restarts
from mmoom.resume.run_record import RunRecord, damage_of, identity_of
from mmoom.resume.step_marker import death_in
from mmoom.utils.text import listed

_RUNS_IN_THIS_PROCESS = count()


@dataclass
class Start:
    """continues: the log folder of the run's last process, if it had one.

    is_restart: a launcher or mmoom has started this process, and not the user.
    """

    record: RunRecord
    checkpoint: str | None
    continues: str | None
    is_restart: bool
    is_first_in_process: bool
    note: str = ''  # about a damaged checkpoint


def may_resume(runner: Runner) -> bool:
    request = resume_request(runner)
    is_wanted = request.is_made or restarts.is_launchers_restart()
    return restarts.is_own_restart() or (is_wanted and bool(request.file or _latest(runner)))


def prepare_start(runner: Runner) -> Start:
    """All ranks call it together. Rank 0 has written the files, so it chooses."""
    peers, journal = peers_of(runner), journal_of(runner)
    number, own_restart = next(_RUNS_IN_THIS_PROCESS), restarts.take_own_restart()
    start = peers.gather(None if peers.rank else _choose(runner, number, own_restart))[0]
    assert start is not None
    if start.note and start.checkpoint is None:
        raise journal.stop('resume', start.note)
    if start.note:
        journal.record('checkpoint', 'fall_back', start.note, checkpoint=start.checkpoint)
    if start.checkpoint is not None:
        ask_to_resume(runner, start.checkpoint)
    if start.continues is not None:
        _note_deaths(runner, start.record, Path(runner.work_dir, start.continues, 'mmoom'))
    start.record.log_folder = os.path.relpath(runner.log_dir, runner.work_dir)
    return start


def _choose(runner: Runner, number: int, own_restart: str | None) -> Start:
    request = resume_request(runner)
    is_asked, named = request.is_made and request.is_open, request.file
    # One script may train several runs in one folder.
    job, latest = f'{restarts.job_name()} run {number}', _latest(runner)
    record = RunRecord.read(runner.work_dir)
    is_same_job = record is not None and record.job == job
    is_restart = own_restart is not None or (is_same_job and restarts.is_launchers_restart())
    checkpoint = own_restart
    if checkpoint is None and record and is_restart and latest:
        checkpoint = None if identity_of(latest) == record.earlier_runs_file else latest
    if checkpoint is None and is_asked and not named:
        checkpoint = latest
    is_known = record is not None and is_asked and (not named or named in record.checkpoints)
    if record is None or not (is_restart or is_known):
        record = RunRecord(earlier_runs_file=identity_of(latest))
    record.job = job
    start = Start(record, checkpoint, record.log_folder or None, is_restart, number == 0)
    if checkpoint is not None and (damage := damage_of(checkpoint)):
        _fall_back(start, checkpoint, damage)
    return start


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
