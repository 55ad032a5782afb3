"""How a process ended, from the starts and ends that its ranks recorded."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from mmoom.utils.processes import is_alive

# A crash or a stop on one rank ends the others too, so the likeliest cause comes first.
_ORDER = (
    'crashed',
    'planned',
    'stopped',
    'interrupted',
    'running',
    'killed',
    'unseen',
    'unknown',
    'ended',
    'finished',
)


class Ending(NamedTuple):
    how: str
    sentence: str


UNKNOWN = Ending('unknown', 'How it ended is not recorded.')


class LastEvents:
    """Keeps those of one process's events that tell how it ended."""

    def __init__(self) -> None:
        self.started_after = 0
        self._states: dict[tuple[int, str], Mapping[str, Any]] = {}  # by rank and phase
        self._stopped_at: object = None
        self._planned_end: Mapping[str, Any] | None = None
        self._hang: Mapping[str, Any] | None = None
        self._iteration = 0

    @property
    def unwritten(self) -> int:
        return max((event.get('unwritten', 0) for event in self._states.values()), default=0)

    def add(self, event: Mapping[str, Any], step: object) -> None:
        kind, action, is_training = event['kind'], event['action'], event['phase'] == 'train'
        if kind == 'run':
            self._states[event['rank'], event['phase']] = event
            if action == 'start' and is_training:
                self.started_after = event['iter']
        elif (kind, action) in (('signal', 'stop'), ('leak', 'restart')):
            self._planned_end = self._planned_end or event
        elif action == 'stop':
            self._stopped_at = self._stopped_at or step
        elif kind == 'hang' and (self._hang is None or event['iter'] > self._hang['iter']):
            self._hang = event
        if action == 'sample' and is_training:
            self._iteration = max(self._iteration, event['iter'])

    def ending(self, has_ranks: bool, is_continued: bool) -> Ending:
        """Older files have only a stop."""
        at = self._stopped_at
        stopped = Ending('stopped', f'Stopped at {at}.' if at else 'Stopped.')
        trainings_first = sorted(self._states.values(), key=lambda event: event['phase'] != 'train')
        endings = [
            stopped if event.get('how') == 'stopped' else _described(event, has_ranks)
            for event in trainings_first
        ]
        endings = endings or [stopped if at else UNKNOWN]
        endings += [_planned(self._planned_end, is_continued)] if self._planned_end else []
        how, sentence = min(endings, key=lambda ending: _ORDER.index(ending.how))
        if is_continued and how in ('killed', 'unseen'):
            how, sentence = 'killed', 'Killed: it recorded no end.'
        if how != 'finished' and (hang := self._hang) and hang['iter'] > self._iteration:
            sentence += (
                f' In iteration {hang["iter"]:,} it logged: {hang.get("message", "a hang.")}'
            )
        return Ending(how, sentence)


def _planned(event: Mapping[str, Any], is_continued: bool) -> Ending:
    after = f'after iteration {event["iter"]:,}'
    if event['kind'] == 'leak':
        waiting = ' It has not restarted yet: --resume goes on from there.' * (not is_continued)
        return Ending('planned', f'Saved and ended {after}, to restart without its leak.{waiting}')
    name = event.get('signal', 'a signal')
    if event.get('saved'):
        return Ending('planned', f'Saved and stopped {after}, since it got {name}.')
    return Ending('planned', f'Stopped by {name} without saving.')


def _described(event: Mapping[str, Any], has_ranks: bool) -> Ending:
    how, rank = event.get('how'), f' on rank {event["rank"]}' * has_ranks
    if event['action'] == 'start':
        return _without_end(event.get('process', {}), rank)
    is_training, count = event['phase'] == 'train', event['iter']
    when = f'after iteration {count:,}' if count else 'before the first iteration ended'
    if how == 'finished' and event.get('seen') is False:
        doubt = "Guard can't see whether the loop was complete, or an error was caught."
        return Ending('ended', f'Ended {when}. {doubt}')
    if how == 'finished':
        return Ending(how, f'Finished {when if is_training else "its evaluation"}.')
    if how in ('crashed', 'interrupted'):
        when = when if is_training else 'in its evaluation'
        return Ending(how, f'{how.capitalize()}{rank} {when}: {event.get("error", "an error")}')
    return UNKNOWN


def _without_end(process: Mapping[str, Any], rank: str) -> Ending:
    if (alive := is_alive(process)) is None:
        host = process.get('host', 'another machine')
        return Ending(
            'unseen',
            f'No end is recorded: it is still running on {host}, or was killed. Only a report '
            'that is made where it ran can tell which.',
        )
    if alive:
        return Ending('running', f'Still running, as process {process["pid"]}.')
    return Ending(
        'killed',
        f'Killed{rank}: its process is gone, and recorded no end. Usual causes are a time limit '
        'and a lack of host memory.',
    )
