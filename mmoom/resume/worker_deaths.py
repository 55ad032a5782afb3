"""Decide what to do when a loader's worker dies."""

from __future__ import annotations

from typing import Any, Sequence

from mmoom.events.journal import Journal
from mmoom.resume.batches import Batches
from mmoom.resume.sample_names import name_of_sample
from mmoom.resume.workers import Activity
from mmoom.utils.processes import name_of_exit

_MOST_IN_A_ROW = 5
# More lost samples than both of these are a fault of the set-up.
_MOST_LOST, _MOST_SHARE = 10, 0.05
_CAUSES = {
    'SIGKILL': 'The system does that when host memory is full. Ask for more, or use fewer workers.',
    'SIGBUS': 'Shared memory may be full. Give Docker a larger --shm-size, or use fewer workers.',
}
_OTHER_CAUSE = 'Set num_workers=0 and persistent_workers=False to see the failure in one process.'


class Unreplaceable(Exception):
    """New workers would die too. The text is for the user."""


class WorkerDeaths:
    def __init__(self) -> None:
        self._places: set[tuple[int, int]] = set()  # a batch's number, and a place in it
        self._in_a_row = self._loaded = self._lost = 0
        self._named: set[str] = set()

    def note_batch(self, batches: Batches) -> None:
        number = batches.next_number
        self._in_a_row = 0
        self._loaded += len(batches.indices_of(number))
        if self._places:
            self._places = {place for place in self._places if number and place[0] >= number}

    def handle(
        self, journal: Journal, batches: Batches, deaths: Sequence[Activity], is_training: bool
    ) -> None:
        """Prepare for new workers. Only in training may a sample be left out."""
        self._in_a_row += 1
        level = journal.visible_level
        for death in deaths:
            how = name_of_exit(death.exit_code or 0)
            indices = batches.indices_of(death.batch)
            what = f'worker {death.worker} of the loader died ({how})'
            name, place = '', (death.batch, death.place or 0)
            if death.place is not None and indices:
                name = name_of_sample(batches.dataset, indices[death.place])
                what += f' while it loaded {name}'
            what += f', in {death.lines}.' if death.lines else '.'
            details: dict[str, Any] = dict(worker=death.worker, ended_by=how, sample=name or None)
            if name and place in self._places:
                self._places.remove(place)
                self._leave_out(batches, place, f'For the second time, {what}', is_training)
                if name not in self._named:
                    message = f'for the second time, {what} Another sample takes its place.'
                    journal.record('worker', 'leave_out', message, level, **details)
                self._named.add(name)
            elif self._in_a_row >= _MOST_IN_A_ROW:
                cause = _CAUSES.get(how, _OTHER_CAUSE)
                raise Unreplaceable(f'New workers keep dying. Last, {what} {cause}')
            else:
                self._places |= {place} if name else set()
                lacking = ', '.join(batches.unstored_state())
                effect = f'They lack their {lacking}.' if lacking else 'The batches stay the same.'
                if name not in self._named:
                    message = f'{what} New workers go on from there. {effect}'
                    journal.record(
                        'worker', 'replace', message, level, exact=not lacking, **details
                    )

    def _leave_out(
        self, batches: Batches, place: tuple[int, int], what: str, is_training: bool
    ) -> None:
        self._lost, self._in_a_row = self._lost + 1, 0
        if self._lost > max(_MOST_LOST, _MOST_SHARE * self._loaded):
            raise Unreplaceable(f'{what} {self._lost} samples have done so by now. {_OTHER_CAUSE}')
        if not (is_training and batches.replace(place[0], [place[1]])):
            raise Unreplaceable(f'{what} Repair that sample, or remove it.')
