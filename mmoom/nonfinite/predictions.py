"""Report non-finite values in evaluation. It changes no prediction, and holds no collective."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from mmoom.journal import Journal
from mmoom.nonfinite.checks import non_finite_weights
from mmoom.nonfinite.first_bad_module import Probe
from mmoom.nonfinite.messages import FaultReport, RankReport
from mmoom.step.recipe import Fault, Status
from mmoom.step.samples import Sample, as_event, listed
from mmoom.utils.forward_state import RandomState, device_of, eager_modules
from mmoom.utils.patching import wrapped_forwards
from mmoom.utils.tensors import floats_in

_DEPTH = 2
_MOST_EXPLAINED = 3


class PredictionWatch:
    """For one evaluation. A detector drops NaN boxes, so the model's main parts are watched too.

    A tensor's maximum shows a NaN or an overflow, and passes over the -inf of a mask.
    """

    def __init__(self, model: nn.Module, journal: Journal, watches_parts: bool) -> None:
        self._model, self._journal, self._device = model, journal, device_of(model)
        self._parts = {
            name: module
            for name, module in (eager_modules(model) if watches_parts else {}).items()
            if name and name.count('.') < _DEPTH and any(True for _ in module.parameters())
        }
        self._maxima: list[Tensor] = []
        self._count = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with wrapped_forwards(self._parts, self._call):
            yield

    def judge(
        self,
        predictions: Sequence[Any],
        samples: Callable[[], list[Sample]],
        predict_again: Callable[[], Any],
        advice: str,
    ) -> None:
        """`predictions` has each sample's tensors."""
        maxima, self._maxima = self._maxima, []
        own = [_maxima_of(one) for one in predictions]
        if _are_finite([*maxima, *(value for ones in own for value in ones)]):
            return
        self._count += 1
        if self._count > _MOST_EXPLAINED:
            return
        probe, found = Probe(self._model), samples()
        with RandomState(self._device).revisited(), probe.attached(), suppress(Exception):
            predict_again()
        origin, rows = probe.origin, [not _are_finite(ones) for ones in own]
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
            f'{journal.phase} batch {journal.iteration} had non-finite outputs, so its scores are '
            f'not to be trusted. {report.why()} {advice}'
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
        with suppress(RuntimeError):  # such as a full device
            self._maxima += _maxima_of(output)
        return output


def _maxima_of(tree: Any) -> list[Tensor]:
    return [values.amax() for values in floats_in(tree)]


def _are_finite(maxima: Sequence[Tensor]) -> bool:
    if not maxima:
        return True
    return bool(
        (torch.stack([one.to(maxima[0].device, torch.float32) for one in maxima]) < torch.inf).all()
    )
