"""What the log says about a non-finite step, from the reports of all ranks."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from mmoom.batch.samples import Sample, as_event, batch_in_words, flaws_in_words
from mmoom.nonfinite.first_bad_module import Origin
from mmoom.step.recipe import Fault
from mmoom.utils.text import listed

TOO_LARGE = 'so large that squaring overflows'


class RankReport(NamedTuple):
    fault: Fault | None
    samples: list[Sample]
    origin: Origin | None


class FaultReport:
    def __init__(self, reports: Sequence[RankReport]) -> None:
        """There is one report for each rank, and at least one has a fault."""
        # SyncBN spreads one rank's NaN to every loss, and DDP to every gradient.
        suspicion = [_suspicion(report) for report in reports]
        self.ranks = [rank for rank, level in enumerate(suspicion) if level == max(suspicion)]
        self._several = len(reports) > 1
        likeliest = [reports[rank] for rank in self.ranks]
        self.fault = next(one.fault for one in (*likeliest, *reports) if one.fault is not None)
        self.origin = likeliest[0].origin
        self.samples = [sample for report in likeliest for sample in report.samples]
        self.flawed = [sample for sample in self.samples if sample.flaws]
        self.suspects = self.flawed or _bad_rows(likeliest[0]) or self.samples

    def account(self) -> str:
        return f'{self.what()}. {self.why()}'.strip()

    def what(self) -> str:
        names = self.fault.names
        if self.fault.where == 'exception':
            what = f'non-finite values raised "{self.fault.text[:200]}"'
        elif self.fault.where == 'buffers':
            what = f'the buffer {listed(names, most=1)} became {self.fault.text or "non-finite"}'
        elif self.fault.where == 'gradients':
            what = f'the loss was finite, but the gradients were {self.fault.text or "not"}'
        elif names:
            what = f'the loss was non-finite ({listed(names)})'
        else:
            what = 'the forward pass was non-finite'
        ranks = listed([str(rank) for rank in self.ranks])
        return f'{what} on rank {ranks}' if self._several else what

    def why(self) -> str:
        sentences = flaws_in_words(self.flawed[:4])
        if self.origin:
            sentences.append(self.origin.sentence)
        if not self.flawed and len(self.suspects) < len(self.samples):
            sentences.append(f'Only {listed([s.name for s in self.suspects])} was affected there.')
        return ' '.join([*sentences, *batch_in_words(self.samples)])

    def details(self) -> dict[str, Any]:
        return dict(
            where=self.fault.where,
            terms=list(self.fault.names) if self.fault.where == 'loss' else [],
            module=self.origin.module if self.origin else None,
            samples=as_event(self.samples),
            ranks=self.ranks,
        )


def effect_of(fault: Fault) -> str:
    """The flaw of a sample that looks sound."""
    if fault.where == 'exception':
        return f'non-finite results that raised "{fault.text[:200]}"'
    if fault.where == 'gradients':
        return f'gradients that are {fault.text or "non-finite"}'
    if fault.where == 'buffers':
        return f'values that make the buffer {listed(fault.names, most=1)} non-finite'
    return f'a non-finite loss ({listed(fault.names)})' if fault.names else 'a non-finite loss'


def _suspicion(report: RankReport) -> tuple[bool, bool, bool]:
    in_forward = report.fault is not None and report.fault.where != 'gradients'
    return any(sample.flaws for sample in report.samples), in_forward, report.origin is not None


def _bad_rows(report: RankReport) -> list[Sample]:
    rows = report.origin.rows if report.origin else []
    if len(rows) != len(report.samples):
        return []
    return [sample for sample, is_bad in zip(report.samples, rows) if is_bad]


def on_divergence(can_rewind: bool, has_config: bool) -> str:
    """What to do next. A resumed run takes its learning rate from the checkpoint."""
    if can_rewind:
        lower = (
            'To try a lower learning rate after --resume, give DivergenceHook lr_scale=0.25.'
            if has_config
            else 'Or try a lower learning rate.'
        )
        return f'Look for a fault in the loss or the data, which no rewind can mend. {lower}'
    resume = (
        'and resume from a checkpoint from before the loss rose. It skips spikes, rewinds, and '
        'lowers the learning rate if needed.'
    )
    if not has_config:
        return f'Give Guard or GuardCallback divergence=True, {resume}'
    return (
        f"Add dict(type='mmoom.DivergenceHook') to custom_hooks, {resume} To lower the rate "
        "yourself, give the hook lr_scale=0.25: --resume ignores the config's rate."
    )
