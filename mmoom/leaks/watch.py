"""Watch memory through a run: report leaks, and save or stop on all ranks together."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Callable, Literal, Mapping

import torch

from mmoom.distributed.peers import Peers
from mmoom.events.journal import Journal
from mmoom.events.types import with_code
from mmoom.leaks.copied_records import CopiedRecords
from mmoom.leaks.detector import MIB, Detector
from mmoom.leaks.gauges import Gauges
from mmoom.leaks.messages import Finding
from mmoom.leaks.other_gpu_growth import OtherGpuGrowth
from mmoom.leaks.trend import BLOCK
from mmoom.utils.units import format_bytes

Notice = Mapping[str, Any]  # an event's fields, with its `message`


@dataclass(frozen=True)
class LeakOptions:
    stop_on_leak: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.stop_on_leak, bool):
            raise ValueError(f'stop_on_leak must be True or False, not {self.stop_on_leak!r}.')


@dataclass(eq=False)
class LeakWatch:
    """Every rank calls `before_step` once an iteration, with `journal.iteration` up to date."""

    journal: Journal  # records the reports, and counts skipped batches
    peers: Peers
    device: torch.device
    roots: Callable[[], Mapping[str, Any]]  # the objects to search, by the start of their paths
    # Called on every rank before host memory runs out. Returns the path.
    save_checkpoint: Callable[[], str] | None = None
    checkpoint_bytes: int = 0  # the host memory needed to save a checkpoint
    holds_gradients: Callable[[], bool] = lambda: False  # which a checkpoint would leave out
    # Called on every rank instead of saving, with the leak's holder, if a restart would help.
    restart: Callable[[str], None] | None = None
    device_limit: int | None = None
    last_iteration: int | None = None
    stop_on_leak: bool = False
    bounded_types: tuple[type, ...] = ()  # types whose instances grow only up to a limit

    def __post_init__(self) -> None:
        self._gauges = Gauges(self.device, self.device_limit)
        self._detector = Detector(self._gauges, self.roots, self.bounded_types, self.peers.size)
        self._other_growth = OtherGpuGrowth(self._gauges, self.last_iteration)
        self._copies = CopiedRecords(self._gauges, self.roots)
        self._occasions: set[str] = set()
        self._skips = self.journal.actions['skip']
        self._steps = 0
        self.reading: dict[str, int] = {}  # each gauge's bytes before the step
        self._free_at_last_save: int | None = None
        self._holders: dict[bool, str] = {}  # by whether they are on the device
        self._has_asked_to_restart = False
        self._saves_again: dict[str, Any] | None = None

    def before_step(self) -> None:
        """Read memory use, and check it every BLOCK steps."""
        self.reading = {}
        with self.journal.optional('read memory use'):
            self.reading = self._sample()
        self._steps += 1
        if self._saves_again is not None and not self.holds_gradients():
            self._save(self._saves_again)
        # The review has collective calls, so this condition must be the same on every rank.
        if self._steps % BLOCK == 0:
            with self.journal.recording_stops():
                self._review()

    def after_step(self) -> None:
        """Needed only if something resets CUDA's peak statistics between steps."""
        with self.journal.optional('read memory use'):
            self._gauges.note_device_peak()

    def mark(self, occasion: Literal['epoch', 'validation']) -> None:
        """Record that an 'epoch' or a 'validation' has ended, to find leaks that they cause."""
        self._occasions.add(occasion)

    def _sample(self) -> dict[str, int]:
        occasions, self._occasions = self._occasions, set()
        if self.journal.actions['skip'] != self._skips:
            self._skips = self.journal.actions['skip']
            occasions.add('skipped batch')
        reading = self._gauges.read(everything=bool(occasions))
        self._detector.add(reading, occasions)
        self._other_growth.add(reading)
        self.journal.plot('memory', **reading)
        return reading

    def _review(self) -> None:
        findings, shortage = [], None
        iteration = self.journal.iteration
        with self.journal.optional('look for a leak'):
            findings += self._detector.review(iteration)
            findings += self._other_growth.review(iteration)
            findings += self._copies.review()
        for finding in findings:
            if finding.holder and finding.cause != 'copies':  # a restart must keep the records
                self._holders[finding.gauge == 'device'] = finding.holder
        with self.journal.optional('check how much memory is left'):
            shortage = self._shortage_notice(iteration) or self._device_notice(iteration)
        reports = [self._notice(finding) for finding in findings]
        for report in reports:
            self.journal.record('leak', 'report', **report)
        if not self.peers.highest(int(bool(reports or shortage)))[0]:
            return

        leak = next((each for each, one in zip(reports, findings) if one.is_leak), None)
        all_reports, shortages, leaks = zip(*self.peers.gather((reports, shortage, leak)))
        if self.peers.rank == 0:
            self._log_other_ranks(all_reports)
        if any(shortages):
            self._warn_and_save(self._first_notice(shortages))
        if self.stop_on_leak and any(leaks):
            notice = self._first_notice(leaks)
            notice['message'] = f'Stopped at a leak, as stop_on_leak asks. {notice["message"]}'
            raise self.journal.stop('leak', **notice)

    def _notice(self, finding: Finding) -> Notice:
        return dict(
            message=self._with_rank(finding.describe(self.last_iteration)),
            gauge=finding.gauge,
            rate=round(finding.rate),
            holder=finding.holder,
            runs_out_at=finding.runs_out_at,
            cause=finding.cause,
            per=list(finding.occasions) or ['iteration'],
            ranks=[self.peers.rank],
        )

    def _with_rank(self, message: str) -> str:
        return f'rank {self.peers.rank}: {message}' if self.peers.size > 1 else message

    def _first_notice(self, notices: tuple[Notice | None, ...]) -> dict[str, Any]:
        ranks = [rank for rank, notice in enumerate(notices) if notice]
        return dict(notices[ranks[0]] or {}, ranks=ranks)

    def _log_other_ranks(self, all_reports: tuple[list[Notice], ...]) -> None:
        """Users read rank 0's log. A leak that several ranks have gets one line there."""
        alike: dict[tuple[Any, ...], list[Notice]] = {}
        for reports in all_reports[1:]:
            for report in reports:
                alike.setdefault((report['cause'], report['holder']), []).append(report)
        for first, *rest in alike.values():
            ranks = ', '.join(str(report['ranks'][0]) for report in rest[:16])
            also = f' Also on rank {ranks}{", ..." * (len(rest) > 16)}.' if rest else ''
            event = dict(first, kind='leak', action='report')
            self.journal.say(with_code(first['message'] + also, event), logging.WARNING)

    def _shortage_notice(self, iteration: int) -> Notice | None:
        """A warning, if host memory is running out and a checkpoint would soon not fit."""
        growth = self._detector.host_growth()
        if growth is None:
            return None
        room = self._gauges.room('host')
        # Memory must last until the next review, or until the next epoch if it leaks per epoch.
        needed = self.checkpoint_bytes + 2 * growth.lump + max(32 * MIB, room.capacity / 50)
        if self._free_at_last_save is not None:
            if room.free > 2 * max(needed, self._free_at_last_save):
                self._free_at_last_save = None
            return None
        runs_out_at = iteration + int(max(0, room.free) / growth.rate)
        if room.free > needed or runs_out_at > (self.last_iteration or runs_out_at):
            return None
        message = (
            f'Host memory runs out near iteration {runs_out_at:,}: '
            f'{format_bytes(max(0, room.free))} is left of {room.limit} '
            f'({format_bytes(room.capacity)}), and use grows by {format_bytes(growth.rate)} an '
            'iteration. The run may then be killed without a traceback.'
        )
        return dict(
            message=self._with_rank(message),
            gauge='host',
            rate=round(growth.rate),
            holder=self._holders.get(False),
            runs_out_at=runs_out_at,
            cause='shortage',
            free=room.free,
            is_own=self._detector.has_own_host_growth(),
        )

    def _device_notice(self, iteration: int) -> Notice | None:
        """A failed allocation on the device can be caught, so only a restart needs a warning."""
        rate = self._detector.device_leak_rate()
        if not rate or self.restart is None or self._has_asked_to_restart:
            return None
        room = self._gauges.room('device')
        needed = 2 * BLOCK * rate + room.capacity / 20  # fragmentation wastes some
        runs_out_at = iteration + int(max(0, room.free) / rate)
        is_worth_it = rate * self._steps > needed  # a run may be near the limit from its start
        ends_first = runs_out_at > (self.last_iteration or runs_out_at)
        if room.free > needed or ends_first or not is_worth_it:
            return None
        message = (
            f'Memory on {self._gauges.device_name} runs out near iteration {runs_out_at:,}: '
            f'{format_bytes(max(0, room.free))} is left, and use grows by {format_bytes(rate)} an '
            'iteration.'
        )
        return dict(
            message=self._with_rank(message),
            gauge='device',
            rate=round(rate),
            holder=self._holders.get(True),
            runs_out_at=runs_out_at,
            cause='shortage',
            free=room.free,
            is_own=True,
        )

    def _warn_and_save(self, notice: dict[str, Any]) -> None:
        # Set on every rank. Otherwise each rank would later ask for another checkpoint.
        if notice['gauge'] == 'host':
            self._free_at_last_save = notice['free']
        is_own = notice.pop('is_own')
        # Report before saving, because saving may use up the remaining memory.
        self.journal.record('leak', 'report', **notice)
        if self.restart is not None and is_own:
            self._has_asked_to_restart = True
            self.restart(notice['holder'] or '')
        else:
            self._save(notice)

    def _save(self, notice: dict[str, Any]) -> None:
        """Memory may not last until the next update, so it saves now, and again after that."""
        if self.save_checkpoint is not None:
            self._saves_again = notice if self.holds_gradients() else None
            with self.journal.optional('save a checkpoint'):
                path = self.save_checkpoint()
                self._gauges.overlook_host_peak()
                notice.update(message=f'Saved {path} to resume from.', checkpoint=path)
                self.journal.record('leak', 'checkpoint', **notice)
