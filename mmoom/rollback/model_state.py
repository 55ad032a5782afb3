"""What a forward pass changes beside buffers: parameters, attributes, queues, own generators.

Copying all of that at every step would be slow. So the first step and that after the first update
copy it all, and show what this model changes. Other steps copy only that.
After a fault the next attempt is watched again:
if it changes something that wasn't copied, the failed attempt may have left a trace there.
"""

from __future__ import annotations

from typing import Any, Collection, Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from mmoom.memory.allocation_errors import if_it_fits
from mmoom.memory.host_limits import share_of_free_memory
from mmoom.rollback.fingerprints import fingerprints, holds_an_iterator
from mmoom.rollback.objects import ARRAYS, ATOMS, can_change, is_a, reachable
from mmoom.rollback.owners import Owner, Place, Variables, with_outside_modules
from mmoom.rollback.snapshot import Snapshot
from mmoom.rollback.variables import Variable
from mmoom.utils.tensors import is_freed, is_small, size_of
from mmoom.utils.torch_private import count_hooks, hook_tables, module_tables, version


class Reading:
    """The fingerprints of some attributes at one moment."""

    def __init__(self, objects: dict[Place, list[Any]]) -> None:
        self.prints = fingerprints(objects)
        self._objects = objects

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reading) and self.prints == other.prints

    def changes_until(self, later: Reading) -> dict[Place, bool]:
        """The places that differ, and whether a tensor or array was written to in place there."""
        before, now = self.prints, later.prints
        changed = [place for place in {**before, **now} if before.get(place) != now.get(place)]
        old_objects = {place: self._objects.get(place, []) for place in changed}
        return {
            place: any(
                is_a(item, ARRAYS) and first != second
                for item, first, second in zip(old_objects[place], before.get(place, ()), prints)
            )
            for place, prints in fingerprints(old_objects).items()
        }


class ModelState:
    """It lasts for the run."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.outside_leaves: list[Tensor] = []
        self._model, self._optimizer = model, optimizer
        self._steps = self._steps_before_update = 0
        self._owners: dict[int, Owner] = {}
        self._watched: dict[int, Owner] = {}
        self._passed_over: set[int] = set()
        self._packages: frozenset[str] = frozenset()
        self._variables = Variables()

    @property
    def is_learning(self) -> bool:
        """A teacher starts equal to its student, so it changes only after the first update."""
        return self._steps in (0, self._steps_before_update)

    def learn_again(self) -> None:
        self._steps = self._steps_before_update = 0

    def note_commit(self, has_updated: bool) -> None:
        self._steps += 1
        if has_updated and not self._steps_before_update:
            self._steps_before_update = self._steps
        if id(self._variables) not in self._watched:
            self._variables.found = {}  # they may hold this step's batch

    def find_owners(
        self, variables: Iterable[Variable], helpers: Iterable[Any], copied: Iterable[int] = ()
    ) -> None:
        """`copied` has the ids of tensors that the caller puts back itself."""
        found = {
            id(module): Owner(module, name, True)
            for name, module in self._model.named_modules()
            if not isinstance(module, nn.parallel.DistributedDataParallel)
        }
        outside = list(self._variables.find(variables, {id(self._optimizer), *found}))
        found = with_outside_modules(found, outside)
        found[id(self._variables)] = self._variables
        others = [one.attributes() for one in found.values() if not one.is_in_model]
        self.outside_leaves = [x for one in others for x in reachable([one]) if is_leaf(x)]
        for helper in helpers:
            owner = found.setdefault(id(helper), Owner(helper, type(helper).__name__))
            self._watched.setdefault(id(helper), owner)
        self._watched = {key: one for key, one in self._watched.items() if key in found}
        self._owners = {**found, **self._watched}
        self._passed_over = {*self._owners, *copied}
        kinds = {type(owner.item) for owner in found.values()}
        self._packages = frozenset(str(kind.__module__).partition('.')[0] for kind in kinds)

    def copy(self) -> StateCopy:
        if not self.is_learning:
            return StateCopy(self, list(self._watched.values()), is_whole=False)
        owners = list(self._owners.values())
        objects = (item for _, value in self._all() for item in self.objects_in(value))
        size = sum({id(item): size_of(item) for item in objects if _is_copied(item)}.values())
        has_room = size < share_of_free_memory() / 4
        whole = if_it_fits(lambda: StateCopy(self, owners, is_whole=True)) if has_room else None
        return whole or StateCopy(self, owners, is_whole=False)

    def objects_in(self, value: Any) -> list[Any]:
        return reachable([[value]], self._packages, self._passed_over)

    def read(self, only_watched: bool = False) -> Reading:
        return Reading({place: self.objects_in(value) for place, value in self._all(only_watched)})

    def iterators(self) -> list[Place]:
        return [place for place, value in self._all() if holds_an_iterator(self.objects_in(value))]

    def places_of(self, tensors: Collection[Tensor]) -> list[Place]:
        wanted = set(map(id, tensors))
        return [place for place, value in self._all() if id(value) in wanted]

    def watch(self, place: Place, is_written: bool) -> None:
        owner = self._watched.setdefault(id(place.owner.item), place.owner)
        if is_written:
            owner.written.add(place.attribute)

    def _all(self, only_watched: bool = False) -> Iterator[tuple[Place, Any]]:
        for owner in (self._watched if only_watched else self._owners).values():
            for name, value in owner.attributes().items():
                yield Place(owner, name), value


class StateCopy:
    """All attributes of these owners, since restoring half of a module's state could break it.

    Unless it `is_whole`, it has the values only of small tensors that are attributes themselves,
    and of those known to be written to. Many models just keep their last results for a while.
    """

    def __init__(self, state: ModelState, owners: Sequence[Owner], is_whole: bool) -> None:
        items = [owner.item for owner in owners]
        self._modules = [item for item in items if isinstance(item, nn.Module)]
        self._hooks = count_hooks(self._modules)
        self._bindings = [owner.bindings() for owner in owners]
        self._owners = set(map(id, items))
        self._left_out: set[tuple[int, str]] = set()
        self._versions: list[tuple[Place, Tensor, int]] = []
        self._lazy: list[tuple[Any, type, Tensor | None]] = []
        objects: dict[int, Any] = {id(t): t for one in self._modules for t in module_tables(one)}
        for module in self._modules:
            if issubclass(type(module), LazyModuleMixin):  # its first call makes it another module
                self._lazy.append((module, type(module), None))
                objects.update({id(table): table for table in hook_tables(module)})
        for owner in owners:
            for name, value in owner.attributes().items():
                for item in () if type(value) in ATOMS else state.objects_in(value)[1:]:
                    if is_a(item, Tensor) and is_lazy(item):
                        self._lazy.append((item, type(item), item.data))
                    elif is_a(item, Tensor) and is_freed(item):
                        continue
                    elif (
                        not is_a(item, ARRAYS)
                        or is_whole
                        or name in owner.written
                        or (item is value and is_small(item))
                    ):
                        objects[id(item)] = item
                    else:
                        self._left_out.add((id(owner.item), name))
                        if is_a(item, Tensor):
                            self._versions.append((Place(owner, name), item, version(item)))
        self._snapshot = Snapshot(objects.values(), with_large=True, on_host=is_whole)

    @property
    def generators(self) -> list[Any]:
        return [generator for generator, _ in self._snapshot.generators]

    def covers(self, place: Place, is_written: bool) -> bool:
        key = id(place.owner.item)
        return key in self._owners and not (is_written and (key, place.attribute) in self._left_out)

    def written_without_a_copy(self) -> list[Place]:
        return [place for place, tensor, before in self._versions if version(tensor) != before]

    def restore(self) -> None:
        # A set-up that adds hooks can't be undone. With its flag put back, it would add them twice.
        if count_hooks(self._modules) > self._hooks:
            self._owners.clear()
        if not self._owners:
            return
        for bindings in self._bindings:
            bindings.restore()
        for item, kind, empty in self._lazy:
            if empty is not None:
                item.data = empty
            item.__class__ = kind
        self._snapshot.restore()


def is_leaf(item: Any) -> bool:
    return is_a(item, Tensor) and item.requires_grad and item.is_leaf


def _is_copied(item: Any) -> bool:
    return is_a(item, Tensor) or (is_a(item, np.ndarray) and can_change(item))
