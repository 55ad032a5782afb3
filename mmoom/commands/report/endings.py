"""How a run ended, from the starts and ends that its ranks recorded."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from mmoom.utils.processes import is_alive

# A crash or a stop on one rank ends the others too, so the likeliest cause comes first.
_ORDER = (
    'crashed',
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


def ending_of(latest: list[Mapping[str, Any]], stopped_at: object, has_ranks: bool) -> Ending:
    """`latest` has each rank's last `run` event of each phase. Older files have only a stop."""
    stopped = Ending('stopped', f'Stopped at {stopped_at}.' if stopped_at else 'Stopped.')
    trainings_first = sorted(latest, key=lambda event: event['phase'] != 'train')
    endings = [
        stopped if event.get('how') == 'stopped' else _described(event, has_ranks)
        for event in trainings_first
    ]
    endings = endings or [stopped if stopped_at else UNKNOWN]
    return min(endings, key=lambda ending: _ORDER.index(ending.how))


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
