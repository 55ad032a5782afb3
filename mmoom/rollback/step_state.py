"""All that one step saves before it starts, and what putting it back has missed."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch.optim import Optimizer

from mmoom.rollback.fingerprints import fingerprints, holds_an_iterator
from mmoom.rollback.forward_state import Attributes, Modes, RandomState
from mmoom.rollback.gradients import Gradients
from mmoom.rollback.model_state import Reading
from mmoom.rollback.owners import Place
from mmoom.rollback.run_state import RunState
from mmoom.rollback.snapshot import Snapshot
from mmoom.rollback.updates import UpdateCopy, changing_weights
from mmoom.rollback.variables import Variable
from mmoom.utils.autograd import leaves_behind
from mmoom.utils.torch_private import versions

_BATCH = 'the batch'


class Beside(NamedTuple):
    """What a step can change, beside its model and its batch.

    variables: gives those that the step uses. It may be slow.
    helpers: objects that are known to change their state, though maybe not in the first step.
    resizers: objects whose attributes hold a random draw for the next batch.
    """

    variables: Callable[[], Iterable[Variable]] = tuple
    helpers: Sequence[Any] = ()
    resizers: Sequence[Any] = ()


class Rollback:
    """`traces` names what a failed attempt has changed, or may have, that wasn't put back.

    `updates` is the copy that only a run with several optimizers has.
    """

    def __init__(
        self,
        run: RunState,
        batch: Any,
        beside: Beside,
        has_gradients: bool,
        unreduced: Sequence[Any] = (),
    ) -> None:
        """`has_gradients`: earlier batches have left some for the next update.

        `unreduced`: a sharded model's other holders of a `grad`.
        """
        self._run, self._beside, self._state = run, beside, run.model
        self.traces: dict[str, None] = {}
        run.save_buffers()
        self._modes = Modes(run.buffers.layout.modules)
        self._parameters = run.all_parameters()
        self.updates: UpdateCopy | None = None
        if run.several is not None:
            weights = changing_weights(run.parameters(), self._parameters)
            on_host, has_gradients = run.copies_gradients_to_host, True
            self.updates = UpdateCopy(run.several, weights, self._parameters, on_host, run.spare)
        self._copied_weights = self.updates.ids if self.updates else set()
        if self._state.is_learning:
            self._find_owners()
        self._copies_images = run.changes_images or self._state.is_learning
        self.batch = Snapshot.of(batch, self._copies_images)
        self._copy = self._state.copy()
        self._versions = versions(self._parameters)
        outside = [*self._state.outside_leaves, *leaves_behind(self.batch.tensors)]
        self.gradients = Gradients(
            [*self._parameters, *outside, *unreduced],
            {} if has_gradients else run.zero_gradients,
            run.copies_gradients_to_host,
        )
        run.copies_gradients_to_host |= self.gradients.are_on_host
        self._rng = self._rng_state()
        self._rng_after: list[Any] = []
        self._optimizer: Snapshot | None = None
        self._has_failed = False
        self._baseline: tuple[Reading, Any] | None = None

    @property
    def is_watching(self) -> bool:
        return self._has_failed or self._state.is_learning

    @property
    def has_copies_on_device(self) -> bool:
        """Of the large ones: the gradients, and what several optimizers change."""
        return self.gradients.are_on_device or bool(self.updates and self.updates.is_on_device)

    def move_to_host(self) -> int:
        """Return the bytes that this frees on the device."""
        return self.gradients.move_to_host() + (self.updates.move_to_host() if self.updates else 0)

    def before_attempt(self) -> None:
        if self._has_failed and self._baseline is None:
            if not self._state.is_learning:
                self._find_owners()
            self.traces.update({place.name: None for place in self._state.iterators()})
            if holds_an_iterator(self.batch.others):
                self.traces[_BATCH] = None
        if self.is_watching and self._baseline is None:
            self._baseline = self._state.read(), self._read_images()

    def look_for_changes(self) -> None:
        """Call it after an attempt's passes, and before the update changes the weights."""
        self._run.changes_images |= self.batch.is_lost
        if written := self._copy.written_without_a_copy():
            self._note_changes(dict.fromkeys(written, True))
        if self._baseline is None:
            return
        state, images = self._baseline
        self._note_changes(state.changes_until(self._state.read()))
        if images != self._read_images():
            self._run.changes_images = True
            if not self._copies_images:
                self.traces[_BATCH] = None

    def would_be_whole(self) -> bool:
        """As far as is known, a rollback now would put back all that the attempt has changed."""
        has_iterators = self._state.iterators() or holds_an_iterator(self.batch.others)
        is_lost = self.batch.is_lost or self._copy.written_without_a_copy()
        has_changed_weights = self.updates is None and versions(self._parameters) != self._versions
        return not (self.traces or has_iterators or is_lost or has_changed_weights)

    def lasting_state(self) -> Any:
        """A fingerprint of the buffers, and of all else that this model is known to change."""
        return self._state.read(only_watched=True), self._run.buffers.checksums()

    def save_optimizer(self) -> None:
        """For an optimizer that runs the model itself, between its changes to the weights."""
        self._optimizer = self._optimizer or Snapshot.of(self._run.optimizer, with_large=True)

    def before_update(self, optimizer: Optimizer) -> None:
        """One of several optimizers is about to step."""
        assert self.updates is not None
        self.updates.before_update(optimizer, self._run.copies_gradients_to_host)

    def restore(self, has_failed: bool) -> None:
        """`has_failed` is false after a measuring pass, which isn't worth watching the next for."""
        self._rng_after = self._rng_after or self._rng_state(self._copy.generators)
        self._has_failed |= has_failed
        self._run.changes_images |= self.batch.is_lost
        self._note_written_tensors()
        updates = self._optimizer or self.updates
        for saved in (updates, self.batch, self._copy, self._modes, self.gradients, *self._rng):
            if saved is not None:
                saved.restore()
        self._run.buffers.restore()
        self._versions = versions(self._parameters)
        self._baseline = None
        torch.clear_autocast_cache()  # its cast weights belong to the abandoned graph

    @property
    def drew_random_numbers(self) -> bool:
        """In the first failed attempt. A model's own generators count as used."""
        before, *after = self._rng[:1] + self._rng_after[:1]
        has_moved = any(state.fingerprint() != before.fingerprint() for state in after)
        return has_moved or bool(self._copy.generators)

    def advance_rng(self) -> None:
        """Set the RNG state to that after the failed attempt, so the next batch gets new draws."""
        for state in self._rng_after:
            state.restore()

    def release(self) -> None:
        """The update is next, and needs the room."""
        self.gradients.release()
        if self.updates is not None:
            self.updates.release()
        del self._copy, self._baseline

    def _find_owners(self) -> None:
        beside = self._beside
        self._state.find_owners(beside.variables(), beside.helpers, self._copied_weights)

    def _rng_state(self, generators: Iterable[Any] = ()) -> list[Any]:
        own = [Snapshot(generators, with_large=False)] if generators else []
        return [RandomState(self._run.device), Attributes(self._beside.resizers), *own]

    def _read_images(self) -> Any:
        return fingerprints({_BATCH: self.batch.large})

    def _note_written_tensors(self) -> None:
        pairs = zip(self._parameters, self._versions, versions(self._parameters))
        changed = [parameter for parameter, before, now in pairs if before != now]
        changed = [one for one in changed if id(one) not in self._copied_weights]
        places = self._state.places_of(changed) if changed else []
        self._note_changes(dict.fromkeys([*places, *self._copy.written_without_a_copy()], True))

    def _note_changes(self, changes: Mapping[Place, bool]) -> None:
        copied = self._state.places_of(self._optimizer.tensors) if self._optimizer else ()
        for place, is_written in changes.items():
            is_mode = place.attribute == 'training' and place.owner.is_in_model
            if place not in copied and not is_mode:
                self._state.watch(place, is_written)
                if self._has_failed and not self._copy.covers(place, is_written):
                    self.traces[place.name] = None
