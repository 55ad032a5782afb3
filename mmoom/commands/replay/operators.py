"""Follow bad values through a step, operator by operator."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from typing import Any, ContextManager, NamedTuple, Sequence

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from mmoom.utils.models import eager_modules
from mmoom.utils.patching import entered, wrapped_forwards
from mmoom.utils.tensors import floats_in, is_strided
from mmoom.utils.torch_private import OperatorMode, is_view, storage_id, storage_of
from mmoom.utils.trees import tensors_in

_FRAMEWORKS = ('torch', 'mmoom', 'mmengine', 'contextlib')
_MUCH_LARGER = 30


class Operation(NamedTuple):
    """`key` is the same for the same operation in another pass."""

    key: tuple[str, str, int]
    line: str
    largest_input: float
    largest: float
    was_given_bad_values: bool

    def describe(self) -> str:
        module, operator, _ = self.key
        return f'{operator}{f" in {module}" * bool(module)}{f", {self.line}" * bool(self.line)}'


class Trace(OperatorMode):
    """Masks are infinite on purpose, so an origin counts only if its values reach the result.

    stop_at: the key of the operation at which to open the debugger.
    """

    def __init__(self, model: nn.Module, stop_at: object = None) -> None:
        super().__init__()
        self.operations: dict[object, Operation] = {}
        self.last_origin: Operation | None = None
        self._model, self._stop_at = model, stop_at
        self._modules = ['']
        self._calls: Counter[object] = Counter()
        self._origins: dict[int, tuple[Operation, StorageWeakRef]] = {}

    def recording(self) -> ContextManager[None]:
        return entered([wrapped_forwards(eager_modules(self._model), self._call), self])

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        # Fresh memory holds anything, and our own checks read bad values on purpose.
        if is_view(operator) or 'empty' in str(operator) or (line := _users_line()) is None:
            return operator(*args, **kwargs)
        place = self._modules[-1], str(operator).replace('aten.', '').replace('.default', '')
        self._calls[place] += 1
        inputs = tensors_in((args, kwargs))
        bad_inputs, largest_input = _bad_ones(inputs), _largest(inputs)
        inherited = self._origin_of(bad_inputs)
        result = operator(*args, **kwargs)
        outputs = tensors_in(result)
        key = (*place, self._calls[place])
        operation = Operation(key, line, largest_input, _largest(outputs), bool(bad_inputs))
        self.operations[key] = operation
        for tensor in _bad_ones(outputs):
            self.last_origin, storage = inherited or operation, storage_of(tensor)
            self._origins[storage_id(storage)] = self.last_origin, StorageWeakRef(storage)
        if key == self._stop_at:
            _debug(operator, args, result)
        return result

    def first_much_larger_than(self, normal: Trace) -> tuple[Operation, float] | None:
        for key, operation in self.operations.items():
            usual = normal.operations[key].largest if key in normal.operations else 0
            if usual and operation.largest > _MUCH_LARGER * max(usual, 1):
                return operation, usual
        return None

    def _origin_of(self, bad: Sequence[Tensor]) -> Operation | None:
        """Where a NaN meets a mask, the NaN is the fault."""
        for tensor in sorted(bad, key=lambda one: not one.isnan().any()):
            if known := self._origins.get(storage_id(storage_of(tensor))):
                return known[0]
        return None

    def _call(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        self._modules.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            self._modules.pop()


def _debug(operator: Any, inputs: Any, result: Any) -> None:
    print('This is the first bad operator. See `operator`, `inputs` and `result`, or go `up`.')
    breakpoint()
    del operator, inputs, result  # the debugger stops on this line


def _users_line() -> str | None:
    """The innermost line outside the frameworks, or None if the operator is mmoom's own."""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        module = str(frame.f_globals.get('__name__'))
        if module.startswith('torch.autograd') and 'backward' in frame.f_code.co_name:
            return 'in backward'
        if module.startswith('mmoom.step'):
            return None
        if module.partition('.')[0] not in _FRAMEWORKS or 'mmengine.model' in module:
            return f'at {frame.f_code.co_filename}:{number}'
    return 'in backward'  # on a GPU it has a thread of its own


def _bad_ones(tensors: Sequence[Tensor]) -> list[Tensor]:
    plain = [tensor for tensor in tensors if is_strided(tensor)]
    return [one for one in plain if not all(values.isfinite().all() for values in floats_in(one))]


def _largest(tensors: Sequence[Tensor]) -> float:
    sizes = (values.float().nan_to_num(posinf=0, neginf=0).abs() for values in floats_in(tensors))
    return max((float(size.max()) for size in sizes), default=0.0)
