"""Find the runs in a work folder, and gather each one's events from all its ranks."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmoom.events import MAX_FILE_BYTES, read_events

MAX_RUNS = 20
_LARGEST_FILE = 8 * MAX_FILE_BYTES
_COMMON_FIELDS = {'version', 'kind', 'phase', 'iter', 'rank', 'action', 'time', 'message'}
_LABELS = {
    ('non_finite', 'skip'): 'non-finite: skipped',
    ('non_finite', 'retry_fp32'): 'non-finite: retried in fp32',
    ('non_finite', 'overflow'): 'fp16 overflow: left to GradScaler',
    ('oom', 'collect'): 'out of memory: retried',
    ('oom', 'recompute'): 'out of memory: recomputed',
    ('oom', 'split'): 'out of memory: split the batch',
    ('oom', 'skip'): 'out of memory: skipped',
    ('oom', 'cpu'): 'out of memory: ran on the CPU',
    ('oom', 'relax'): 'memory to spare: faster plan',
    ('headroom', 'advise'): 'advice on batch size',
    ('leak', 'report'): 'leak found',
    ('leak', 'checkpoint'): 'saved a rescue checkpoint',
}
# Growth that MemoryLeakHook reports, but that is not a leak, by the event's `cause`.
_OTHER_GROWTH = {
    'peak': "a step's peak grows",
    'fragmentation': 'fragmentation grows',
    'neighbour': 'outside memory grows',
    'shortage': 'host memory runs short',
}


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
    cause: str

    @property
    def label(self) -> str:
        if (self.kind, self.action) == ('leak', 'report') and self.cause in _OTHER_GROWTH:
            return _OTHER_GROWTH[self.cause]
        kind = {'oom': 'out of memory', 'non_finite': 'non-finite'}.get(self.kind, self.kind)
        action = 'stopped the run' if self.action == 'stop' else self.action
        return _LABELS.get((self.kind, self.action), f'{kind}: {action}')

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
    last_iteration: int = 0
    last_time: float = 0
    # curves[phase][name][rank][iteration], where name is 'loss' or a gauge
    curves: dict[str, dict[str, dict[int, dict[int, float | None]]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    )
    incidents: dict[Incident, set[int]] = field(default_factory=lambda: defaultdict(set))
    samples: dict[str, Sample] = field(default_factory=dict)
    plans: dict[Plan, set[Step]] = field(default_factory=lambda: defaultdict(set))
    leaks: dict[tuple[str, int, str | None], Leak] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return (self.folder.parent if self.folder.name == 'mmoom' else self.folder).name

    @property
    def timeline(self) -> list[Incident]:
        return sorted(self.incidents, key=lambda item: (item.step, item.action == 'stop'))

    @property
    def suspects(self) -> list[Sample]:
        """Samples at fault, then those that were in the most failed batches."""
        return sorted(self.samples.values(), key=lambda item: (not item.faults, -len(item.steps)))

    def read(self, path: Path) -> None:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f'{path} is over {_LARGEST_FILE >> 20} MiB: no hook writes that much.')
        iteration = 0
        for number, event in enumerate(read_events(path), 1):
            try:
                phase, count = str(event['phase']), int(event['iter'])
                iteration = count if phase == 'train' else iteration
                self._add(event, Step(iteration, 0 if phase == 'train' else count, phase))
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                raise ValueError(f'Event {number} of {path} is malformed: {error!r}.') from error

    def _add(self, event: dict[str, Any], step: Step) -> None:
        kind, action, rank = str(event['kind']), str(event['action']), int(event['rank'])
        self.ranks.add(rank)
        self.last_iteration = max(self.last_iteration, step.iteration)
        self.last_time = max(self.last_time, float(event.get('time') or 0))
        if action == 'sample':
            for name, value in event.items():
                is_curve = name == 'loss' if kind == 'loss' else kind == 'memory'
                is_number = value is None or isinstance(value, (int, float))
                if is_curve and is_number and name not in _COMMON_FIELDS:
                    points = self.curves[step.phase][name][rank]
                    points[step.batch or step.iteration] = _optional(float, value)
            return

        message, cause = str(event.get('message', '')), str(event.get('cause', ''))
        self.incidents[Incident(step, kind, action, message, cause)].add(rank)
        # If the batch fitted with another memory plan, none of its samples is at fault.
        if kind == 'non_finite' or (kind == 'oom' and action in ('skip', 'cpu', 'stop')):
            batch = event.get('samples') or ()
            # If some samples have flaws, the others in the batch are not at fault.
            for sample in [sample for sample in batch if sample.get('flaws')] or batch:
                self._add_sample(sample, kind, step)
        if kind == 'oom' and action in ('recompute', 'split', 'relax') and event.get('plan'):
            blocks = (event['plan'].get('recompute') or {}).items()
            recompute = tuple((name, int(chunks)) for name, chunks in blocks)
            parts = int(event['plan'].get('parts', 1))
            self.plans[Plan(recompute, parts, _optional(bool, event.get('exact')))].add(step)
        if kind == 'leak' and event.get('gauge') and cause not in _OTHER_GROWTH:
            self._add_leak(event, step, rank)

    def _add_sample(self, fields: dict[str, Any], kind: str, step: Step) -> None:
        file = str(fields.get('file') or '(no file name)')
        sample = self.samples.setdefault(file, Sample(file))
        sample.steps.add(step)
        sample.kinds.add(kind)
        if not sample.flaws:
            sample.flaws = [str(flaw) for flaw in fields.get('flaws') or ()]
            sample.boxes = [
                [_optional(float, value) for value in (left, top, right, bottom)]
                for left, top, right, bottom in fields.get('boxes') or ()
            ]
            sample.bad_boxes = set(fields.get('bad_boxes') or ())
            sample.size = tuple(map(int, fields.get('size') or ()))
            sample.instances = _optional(int, fields.get('instances'))
            sample.mixed = bool(fields.get('mixed'))

    def _add_leak(self, event: dict[str, Any], step: Step, rank: int) -> None:
        """A later event about the same holder updates its numbers."""
        gauge, holder = str(event['gauge']), _optional(str, event.get('holder'))
        rate = _optional(float, event.get('rate'))
        end = _optional(int, event.get('runs_out_at'))
        # When a leak stops the run, every rank records the event of the rank that leaks.
        for owner in map(int, event.get('ranks') or [rank]):
            known = self.leaks.get((gauge, owner, holder))
            first = known.step if known else step
            self.leaks[gauge, owner, holder] = Leak(first, gauge, owner, holder, rate, end)


def _optional(convert: type, value: Any) -> Any:
    return None if value is None else convert(value)


def find_runs(path: Path) -> list[Run]:
    """The runs in a work folder, a run's folder or an event file, newest first."""
    path = path.resolve(strict=True)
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
    found = [run for run in runs.values() if run.ranks]
    if not found:
        raise ValueError(f'{files[0]} holds no complete mmoom event.')
    return sorted(found, key=lambda run: (run.last_time, run.name), reverse=True)
