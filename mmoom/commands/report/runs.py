"""Find the runs in a work folder, and gather each one's events from all its ranks."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mmoom.commands.report.endings import Ending, ending_of
from mmoom.commands.report.fields import checked_fields
from mmoom.events.advice import Advice
from mmoom.events.file import MAX_FILE_BYTES, numbered_lines, parse_event
from mmoom.events.types import LEAKS, type_of
from mmoom.utils.text import counted

MAX_RUNS = 20
_LARGEST_FILE = 8 * MAX_FILE_BYTES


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

    @property
    def is_remark(self) -> bool:
        """A remark belongs to the whole run, not to the step at which it was written."""
        return self.action in ('summary', 'advise')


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


@dataclass
class Run:
    folder: Path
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
    states: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)  # by rank and phase
    bad_lines: int = 0
    first_bad_line: str = ''  # where it is, and what is wrong with it
    bad_files: list[str] = field(default_factory=list)  # each name, with the reason

    @property
    def name(self) -> str:
        return (self.folder.parent if self.folder.name == 'mmoom' else self.folder).name

    @cached_property
    def ending(self) -> Ending:
        stops = [item.step for item in self.incidents if item.action == 'stop']
        return ending_of(
            list(self.states.values()), stops[0] if stops else None, len(self.ranks) > 1
        )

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
        if count := max((event.get('unwritten', 0) for event in self.states.values()), default=0):
            notes.append(f'{counted(count, "event")} that the run could not write')
        return [f'Left out: {note}.' for note in notes]

    def read(self, path: Path) -> None:
        try:
            size = path.stat().st_size
            if not path.is_file():  # opening a pipe would wait for ever
                raise OSError('it is not a regular file')
            if size > _LARGEST_FILE:
                raise OSError(f'it is over {_LARGEST_FILE >> 20} MiB, and no hook writes that much')
            self._read_lines(path)
        except OSError as error:
            self.bad_files.append(f'{path.name}: {error.strerror or error}')

    def _read_lines(self, path: Path) -> None:
        iteration = 0
        for number, line in numbered_lines(path):
            try:
                event = checked_fields(parse_event(line))
            except ValueError as error:
                self.bad_lines += 1
                if self.bad_lines == 1:
                    self.first_bad_line = f'line {number:,} of {path.name}: {error}'
                continue
            phase, count = event['phase'], event['iter']
            iteration = count if phase == 'train' else iteration
            self._add(event, Step(iteration, 0 if phase == 'train' else count, phase))

    def _add(self, event: dict[str, Any], step: Step) -> None:
        kind, action, rank = event['kind'], event['action'], event['rank']
        self.advice.add(event)
        self.ranks.add(rank)
        self.phases.add(step.phase)
        self.last_iteration = max(self.last_iteration, step.iteration)
        self.last_time = max(self.last_time, event.get('time') or 0)
        if action == 'sample':
            for name, value in event['points'].items():
                self.curves[step.phase][name][rank][step.batch or step.iteration] = value
            return

        if kind == 'run':
            self.states[rank, step.phase] = event
        if kind in ('run', 'time'):
            return
        row = type_of(event)
        self.incidents[Incident(step, kind, action, event.get('message', ''), row.label)].add(rank)
        if event.get('exact') is False:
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
        file = fields.get('file') or '(no file name)'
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


def find_runs(path: Path) -> list[Run]:
    """The runs in a work folder, a run's folder or an event file, newest first."""
    path.stat()  # for a loop of links, `resolve` raises no OSError
    path = path.resolve()
    patterns = ('events*.jsonl', 'mmoom/events*.jsonl', '*/mmoom/events*.jsonl')
    files = [path] if path.is_file() else [file for glob in patterns for file in path.glob(glob)]
    if not files:
        raise ValueError(
            f'{path} has no mmoom events. Give the work_dir of a run with the hooks, which write '
            '<work_dir>/<timestamp>/mmoom/events_rank0.jsonl.'
        )
    runs: dict[Path, Run] = {}
    for file in sorted(files):
        runs.setdefault(file.parent, Run(file.parent)).read(file)
    found = [run for run in runs.values() if run.ranks or run.left_out]
    if not any(run.ranks for run in found):
        reasons = found[0].left_out if found else []
        raise ValueError(' '.join([f'{path} has no readable mmoom event.', *reasons]))
    return sorted(found, key=lambda run: (run.last_time, run.name), reverse=True)
