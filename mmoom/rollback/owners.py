"""Find the objects whose state a step can change."""

from __future__ import annotations

from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, Iterable, Iterator, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmoom.rollback.fingerprints import holds_an_iterator
from mmoom.rollback.forward_state import Attributes
from mmoom.rollback.objects import ARRAYS, ATOMS, GENERATORS, is_a, reachable
from mmoom.rollback.variables import Variable
from mmoom.utils.tensors import is_strided, size_of
from mmoom.utils.torch_private import buffers_of, own_attributes

_FUNCTIONS = frozenset({FunctionType, MethodType, partial})
_LARGEST_VARIABLE = 2**26  # bytes. Larger tensors of a user's loop are its data.
_MOST_INSIDE = 256  # and so is a variable that holds more things than this


class Owner:
    """A module or another object with state.

    `is_in_model`: if so, `Buffers` copies its ordinary buffers.
    `written`: the attributes whose tensors were seen to change in place.
    """

    def __init__(self, item: Any, name: str, is_in_model: bool = False) -> None:
        self.item, self.name, self.is_in_model = item, name, is_in_model
        self.written: set[str] = set()

    def attributes(self) -> dict[str, Any]:
        is_module = isinstance(self.item, nn.Module)
        found = own_attributes(self.item) if is_module else dict(vars(self.item))
        if self.is_in_model:
            for name, buffer in buffers_of(self.item).items():
                if type(buffer) is Tensor and is_strided(buffer):
                    found.pop(name, None)
        # mmoom's own wrappers and notes come and go during an attempt.
        return {
            name: value
            for name, value in found.items()
            if not (type(value) in _FUNCTIONS or name.startswith('mmoom_'))
        }

    def bindings(self) -> Any:
        """Its `restore` makes each attribute refer to the object that it refers to now."""
        return Attributes([self.item])


class Variables(Owner):
    """The tensors, arrays, generators and optimizers of a user's loop, wherever it keeps them.

    Its numbers and lists are left alone: they count and log, and are no part of the step.
    """

    def __init__(self) -> None:
        super().__init__(self, '')
        self.found: dict[str, Variable] = {}

    def attributes(self) -> dict[str, Any]:
        values = {name: variable.get() for name, variable in self.found.items()}
        return {name: value for name, value in values.items() if _is_state(value)}

    def bindings(self) -> Any:
        return _Bindings([(variable, variable.get()) for variable in self.found.values()])

    def find(
        self, variables: Iterable[Variable], known: set[int]
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield the modules among them."""
        self.found = {}
        for variable in variables:
            for one in [variable, *islice(_inside(variable, known), _MOST_INSIDE)]:
                value = one.get()
                if is_a(value, nn.Module):
                    yield one.name, value
                elif id(value) not in known and (value is None or _is_state(value)):
                    taken = one.name in self.found
                    self.found[f'{one.name}#{len(self.found)}' if taken else one.name] = one


class _Bindings(NamedTuple):
    values: list[tuple[Variable, Any]]

    def restore(self) -> None:
        for variable, before in self.values:
            if (now := variable.get()) is not before and _is_state(now):
                variable.set(before)


class Place(NamedTuple):
    owner: Owner
    attribute: str

    @property
    def name(self) -> str:
        return f'{self.owner.name}.{self.attribute}'.lstrip('.')


def with_outside_modules(
    owners: dict[int, Owner], modules: Iterable[tuple[str, nn.Module]]
) -> dict[int, Owner]:
    """Add these modules, and those that any owner keeps unregistered, as a teacher in a list."""
    pending = list(owners.values())

    def add(name: str, root: nn.Module) -> None:
        for inner, module in root.named_modules(prefix=name) if id(root) not in owners else ():
            if id(module) not in owners and not isinstance(module, DistributedDataParallel):
                owners[id(module)] = Owner(module, inner)
                pending.append(owners[id(module)])

    for name, module in modules:
        add(name, module)
    for owner in pending:
        for attribute, value in owner.attributes().items():
            for item in () if type(value) in ATOMS else reachable([value]):
                if is_a(item, nn.Module):
                    add(Place(owner, attribute).name, item)
    return owners


def _inside(variable: Variable, known: set[int]) -> Iterator[Variable]:
    for item in reachable([variable.get()], stop_at=known):
        if is_a(item, dict) and not is_a(variable.get(), Optimizer):
            yield from (Variable(f'{variable.name}.{key}', item, key) for key in dict.keys(item))
        elif is_a(item, (list, tuple)):
            yield from (Variable.constant(variable.name, one) for one in item if one is not None)


def _is_state(value: Any) -> bool:
    if is_a(value, ARRAYS):
        return size_of(value) <= _LARGEST_VARIABLE or getattr(value, 'requires_grad', False)
    return is_a(value, (Optimizer, *GENERATORS)) or holds_an_iterator([value])
