"""Find the runs in a work folder, and gather each one's events from all its processes and ranks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from mmoom.commands.report.endings import UNKNOWN, Ending, LastEvents
from mmoom.commands.report.fields import checked_fields
from mmoom.commands.report.processes import Process, find_chains, lines_of
from mmoom.events.advice import Advice, name_of
from mmoom.events.file import parse_event
from mmoom.events.types import LEAKS, type_of
from mmoom.utils.text import counted

MAX_RUNS = 20
# These happen to a process, and not to a step. They stay true when a restart trains the step again.
_OF_THE_PROCESS = ('run', 'resume', 'signal', 'process', 'worker', 'hang', 'leak', 'checkpoint')


class Step(NamedTuple):
    """`batch` is 0 in training. In evaluation, `iteration` is the last one recorded before it."""

    iteration: int
    batch: int
    phase: str

    def __str__(self) -> str:
        if self.phase == 'train':
            return f'iteration {self.iteration:,}'
        after = f' after iteration {self.iteration:,}' if self.iteration else ''
        return f'{self.phase} batch {self.batch:,}{after}'


class Incident(NamedTuple):
    step: Step
    kind: str
    action: str
    message: str
    label: str
    process: str = ''  # only for what can happen at one step in each process

    @property
    def is_remark(self) -> bool:
        """A remark belongs to the whole run, not to the step at which it was written."""
        return self.action in ('summary', 'advise') or self.kind == 'exclude'


@dataclass
class Sample:
    file: str
    steps: set[Step] = field(default_factory=set)
    kinds: set[str] = field(default_factory=set)
    flaws: list[str] = field(default_factory=list)
    boxes: list[list[float | None]] = field(default_factory=list)
    bad_boxes: set[int] = field(default_factory=set)
    size: tuple[int, ...] = ()
    instances: int | None = None
    mixed: bool = False

    @property
    def faults(self) -> list[str]:
        return self.flaws + ["didn't fit in memory"] * ('oom' in self.kinds)


class Plan(NamedTuple):
    recompute: tuple[tuple[str, int], ...]
    parts: int
    exact: bool | None
    offloads: bool = False


class Leak(NamedTuple):
    step: Step
    gauge: str
    rank: int
    holder: str | None
    rate: float | None
    runs_out_at: int | None


class Restart(NamedTuple):
    ended: Process
    ending: Ending
    resumed_after: int


@dataclass
class Run:
    """It reads the files of its `processes`, which come oldest first."""

    processes: list[Process]
    restarts: list[Restart] = field(default_factory=list)
    ending: Ending = UNKNOWN
    counted_steps: Counter[str] = field(default_factory=Counter)  # by code, with or without events
    ranks: set[int] = field(default_factory=set)
    phases: set[str] = field(default_factory=set)
    last_iteration: int = 0
    last_time: float = 0
    # curves[phase][name][rank][iteration], where name is 'loss' or a gauge
    curves: dict[str, dict[str, dict[int, dict[int, float | None]]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    )
    incidents: dict[Incident, set[int]] = field(default_factory=lambda: defaultdict(set))
    samples: dict[str, Sample] = field(default_factory=dict)
    plan_uses: list[tuple[Plan, Step]] = field(default_factory=list)
    inexact_steps: set[Step] = field(default_factory=set)
    leaks: dict[tuple[str, int, str | None], Leak] = field(default_factory=dict)
    spikes: dict[int, float] = field(default_factory=dict)  # the loss of each that was skipped
    rewinds: dict[int, int] = field(default_factory=dict)  # from an iteration, to an earlier one
    advice: Advice = field(default_factory=Advice)
    unwritten: int = 0
    bad_lines: int = 0
    first_bad_line: str = ''  # where it is, and what is wrong with it
    bad_files: list[str] = field(default_factory=list)  # each name, with the reason

    def __post_init__(self) -> None:
        first_iteration = math.inf
        for number, process in enumerate(self.processes, 1):
            later = [one.resumed_after for one in self.processes[number:]]
            last = self._read(process, min(later, default=math.inf))
            self.ending = last.ending(len(self.ranks) > 1, is_continued=bool(later))
            self.unwritten += last.unwritten
            if later:
                self.restarts.append(Restart(process, self.ending, later[0]))
                first_iteration = min(first_iteration, last.started_after + 1, later[0] + 1)
                self.advice.go_on(int(first_iteration))

    @property
    def folder(self) -> Path:
        return self.processes[-1].folder

    @property
    def name(self) -> str:
        first, last = self.processes[0].name, self.processes[-1].name
        return f'{first} to {last}' if self.restarts else last

    @property
    def timeline(self) -> list[Incident]:
        return sorted(self.incidents, key=lambda item: (item.step, item.action == 'stop'))

    @property
    def suspects(self) -> list[Sample]:
        """Samples at fault, then those that were in the most failed batches."""
        return sorted(self.samples.values(), key=lambda item: (not item.faults, -len(item.steps)))

    @property
    def plans(self) -> dict[Plan, set[Step]]:
        """A plan isn't exact at a step of which any event, on any rank, says that it isn't."""
        plans = defaultdict(set)
        for plan, step in self.plan_uses:
            plans[plan._replace(exact=False) if step in self.inexact_steps else plan].add(step)
        return plans

    @property
    def left_out(self) -> list[str]:
        """A sentence for each part of the files that could not be read."""
        notes = list(self.bad_files)
        if self.bad_lines:
            lines = counted(self.bad_lines, 'unreadable line')
            notes.append(f'{lines}. The first is {self.first_bad_line}')
        if self.unwritten:
            notes.append(f'{counted(self.unwritten, "event")} that the run could not write')
        return [f'Left out: {note}.' for note in notes]

    def _read(self, process: Process, kept_until: float) -> LastEvents:
        """A later process trained the iterations after `kept_until` again."""
        last = LastEvents()
        steps: Counter[str] = Counter()
        for path, lines in process.files.items():
            try:
                for event, step in self._events_in(path, lines):
                    last.add(event, step)
                    self.ranks.add(event['rank'])
                    self.last_time = max(self.last_time, event.get('time') or 0)
                    if step.iteration <= kept_until:
                        steps |= Counter(event.get('steps', {}))
                        self._add(event, step, process)
                    elif _outlasts_its_step(event):
                        self._add(event, step, process, is_undone=True)
            except OSError as error:
                self.bad_files.append(f'{self._name_of(path)}: {error.strerror or error}')
        self.counted_steps += steps
        return last

    def _events_in(self, path: Path, lines: range) -> Iterator[tuple[dict[str, Any], Step]]:
        iteration = 0
        for number, line in lines_of(path):
            if number not in lines:
                continue
            try:
                event = checked_fields(parse_event(line))
            except ValueError as error:
                self.bad_lines += 1
                if self.bad_lines == 1:
                    self.first_bad_line = f'line {number:,} of {self._name_of(path)}: {error}'
                continue
            phase, count = event['phase'], event['iter']
            iteration = count if phase == 'train' else iteration
            yield event, Step(iteration, 0 if phase == 'train' else count, phase)

    def _name_of(self, path: Path) -> str:
        return '/'.join(path.parts[-3:]) if len(self.processes) > 1 else path.name

    def _add(
        self, event: dict[str, Any], step: Step, process: Process, is_undone: bool = False
    ) -> None:
        kind, action, rank = event['kind'], event['action'], event['rank']
        self.advice.add(event, is_undone)
        self.phases.add(step.phase)
        if not is_undone and kind not in ('resume', 'process'):  # they name a step yet to come
            self.last_iteration = max(self.last_iteration, step.iteration)
        if action == 'sample':
            for name, value in event['points'].items():
                self.curves[step.phase][name][rank][step.batch or step.iteration] = value
            return

        if kind in ('run', 'time'):
            return
        row = type_of(event)
        owner = process.name if kind in ('resume', 'signal', 'process') else ''
        incident = Incident(step, kind, action, event.get('message', ''), row.label, owner)
        self.incidents[incident].add(rank)
        if event.get('exact') is False and not is_undone:
            self.inexact_steps.add(step)
        # If the batch fitted with another memory plan, none of its samples is at fault.
        left_out = kind == 'oom' and action in ('skip', 'cpu', 'stop')
        if left_out or kind in ('non_finite', 'data', 'divergence'):
            batch = event.get('samples', ())
            # If some samples have flaws, the others in the batch are not at fault.
            for sample in [sample for sample in batch if sample.get('flaws')] or batch:
                self._add_sample(sample, kind, step)
        if (
            kind == 'oom'
            and action in ('recompute', 'offload', 'split', 'relax')
            and event.get('plan')
        ):
            recompute, parts = event['plan'].get('recompute', ()), event['plan'].get('parts', 1)
            offloads = 'on_device' in event['plan']
            self.plan_uses.append((Plan(recompute, parts, event.get('exact'), offloads), step))
        if kind == 'divergence' and event.get('where') == 'loss' and event.get('value'):
            self.spikes[step.iteration] = event['value']
        if kind == 'divergence' and 'to' in event:
            self.rewinds[step.iteration] = event['to']
        if row in LEAKS and event.get('gauge'):
            self._add_leak(event, step, rank)

    def _add_sample(self, fields: dict[str, Any], kind: str, step: Step) -> None:
        file = name_of(fields, step.iteration) or '(no file name)'
        sample = self.samples.setdefault(file, Sample(file))
        sample.steps.add(step)
        sample.kinds.add(kind)
        if not sample.flaws:
            sample.flaws = fields.get('flaws', [])
            sample.boxes = fields.get('boxes', [])
            sample.bad_boxes = set(fields.get('bad_boxes', ()))
            sample.size = tuple(fields.get('size', ()))
            sample.instances = fields.get('instances')
            sample.mixed = bool(fields.get('mixed'))

    def _add_leak(self, event: dict[str, Any], step: Step, rank: int) -> None:
        """A later event about the same holder updates its numbers."""
        gauge, holder = event['gauge'], event.get('holder')
        # A stop lists every rank that leaks, but has the holder and figures of the first only.
        owner = (event.get('ranks') or [rank])[0]
        known = self.leaks.get((gauge, owner, holder))
        self.leaks[gauge, owner, holder] = Leak(
            known.step if known else step,
            gauge,
            owner,
            holder,
            event.get('rate'),
            event.get('runs_out_at'),
        )


def _outlasts_its_step(event: dict[str, Any]) -> bool:
    action = event['action']
    return action == 'stop' or (event['kind'] in _OF_THE_PROCESS and action != 'leave_out')


def find_runs(path: Path) -> list[Run]:
    """The runs in a work folder, a run's folder or an event file, newest first."""
    path.stat()  # for a loop of links, `resolve` raises no OSError
    path = path.resolve()
    runs = list(map(Run, find_chains(path)))
    if not runs:
        raise ValueError(
            f'{path} has no mmoom events. Give the work_dir of a run with the hooks, which write '
            '<work_dir>/<timestamp>/mmoom/events_rank0.jsonl.'
        )
    found = [run for run in runs if run.ranks or run.left_out]
    if not any(run.ranks for run in found):
        reasons = found[0].left_out if found else []
        raise ValueError(' '.join([f'{path} has no readable mmoom event.', *reasons]))
    return sorted(found, key=lambda run: (run.last_time, run.name), reverse=True)
