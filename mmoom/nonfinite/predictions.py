"""Report non-finite values in evaluation. It changes no prediction, and holds no collective."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from mmoom.batch.samples import Sample, as_event
from mmoom.events.journal import Journal
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.nonfinite.first_bad_module import Origin
from mmoom.nonfinite.messages import FaultReport, RankReport
from mmoom.step.recipe import Fault, Status
from mmoom.utils.models import device_of, eager_modules
from mmoom.utils.patching import wrapped_forwards
from mmoom.utils.tensors import floats_in
from mmoom.utils.text import listed
from mmoom.utils.torch_private import hook_tables

_DEPTH = 2
_MOST_EXPLAINED = 3
_MOST_ROWS = 1024


class PredictionWatch:
    """For one evaluation. A detector drops NaN boxes, so the model's main parts are watched too.

    A tensor's maximum shows a NaN or an overflow, and passes over the -inf of a mask. No batch
    is run again, since a model may keep state. So all layers are watched only after a fault.
    """

    def __init__(self, model: nn.Module, journal: Journal, watches_parts: bool) -> None:
        self._model, self._journal, self._device = model, journal, device_of(model)
        modules = eager_modules(model) if watches_parts else {}
        self._layers = {name: module for name, module in modules.items() if name}
        self._parts = {
            name: module
            for name, module in self._layers.items()
            if '.' not in name or (name.count('.') < _DEPTH and list(module.parameters()))
        }
        self._maxima: list[tuple[str, Tensor]] = []
        self._count = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        is_searching = 0 < self._count < _MOST_EXPLAINED
        watched = self._layers if is_searching else self._parts
        with wrapped_forwards(watched, self._call), ExitStack() as stack:
            for name, module in watched.items():
                if any(hook_tables(module)):  # a hook may replace the output
                    note = functools.partial(self._note, name)
                    stack.enter_context(module.register_forward_hook(note))
            yield

    def judge(
        self, predictions: Sequence[Any], samples: Callable[[], list[Sample]], advice: str
    ) -> None:
        """`predictions` has each sample's tensors."""
        maxima, self._maxima = self._maxima, []
        own = [_maxima_of(one) for one in predictions]
        if _are_finite(
            [*(value for _, value in maxima), *(value for ones in own for value in ones)]
        ):
            return
        self._count += 1
        if self._count > _MOST_EXPLAINED:
            return
        found, origin = samples(), self._origin_among(maxima)
        rows = [not _are_finite(ones) for ones in own]
        if origin and any(rows):
            origin = origin._replace(rows=rows)
        report = FaultReport([RankReport(Fault(Status.NON_FINITE, 'predictions'), found, origin)])
        if names := non_finite_weights(self._model, self._device):
            advice = (
                f'The weights {listed(names, most=3)} are non-finite: use an earlier checkpoint.'
            )
        elif report.flawed:
            advice = ''
        journal = self._journal
        message = (
            f'{journal.phase} batch {journal.iteration} had non-finite outputs, which the metrics '
            f'scored as they are. {report.why()} {advice}'
        )
        details: dict[str, Any] = dict(
            report.details(), samples=as_event(report.suspects), ranks=[journal.rank]
        )
        journal.record('non_finite', 'predictions', message.strip(), **details)

    def summarise(self) -> None:
        if self._count > _MOST_EXPLAINED:
            message = (
                f'{self._count:,} {self._journal.phase} batches had non-finite outputs in all.'
            )
            self._journal.record('non_finite', 'summary', message, batches=self._count)

    def _call(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._note(name, module, args, output)
        return output

    def _note(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        with suppress(RuntimeError):  # such as a full device
            self._maxima += [(name, maximum) for maximum in _maxima_of(output)]

    def _origin_among(self, maxima: Sequence[tuple[str, Tensor]]) -> Origin | None:
        for name, maximum in maxima:
            if not _are_finite([maximum]):
                label = f'{name} ({type(self._layers[name]).__name__})'
                rows = (~(maximum < torch.inf)).tolist()
                return Origin(name, f'The first non-finite output came from {label}.', rows)
        return None


def _maxima_of(tree: Any) -> list[Tensor]:
    """One for each row, where the rows may be a batch's samples."""
    return [
        values.amax(tuple(range(1, values.dim())))
        if values.dim() > 1 and len(values) <= _MOST_ROWS
        else values.amax()[None]
        for values in floats_in(tree)
    ]


def _are_finite(maxima: Sequence[Tensor]) -> bool:
    if not maxima:
        return True
    joined = torch.cat([one.to(maxima[0].device, torch.float32) for one in maxima])
    return bool((joined < torch.inf).all())
