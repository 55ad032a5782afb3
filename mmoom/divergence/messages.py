"""What the log says about a spike, from the reports of all ranks."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from mmoom.batch.samples import Sample, as_event, batch_in_words, flaws_in_words
from mmoom.divergence.history import Spike


class RankReport(NamedTuple):
    spikes: list[Spike]
    samples: list[Sample]


class SpikeReport:
    def __init__(self, reports: Sequence[RankReport]) -> None:
        """At least one report has a spike."""
        # DDP spreads one rank's spike to every gradient, and SyncBN to every statistic.
        self.rank = max(range(len(reports)), key=lambda rank: _suspicion(reports[rank]))
        self.spikes = reports[self.rank].spikes or next(one.spikes for one in reports if one.spikes)
        self.samples = reports[self.rank].samples
        self.flawed = [sample for sample in self.samples if sample.flaws]
        self._several = len(reports) > 1

    def account(self, harm: str = '') -> str:
        on_rank = f' on rank {self.rank}' * self._several
        sentences = [f'{describe_spikes(self.spikes)}{on_rank}.', *[harm] * bool(harm)]
        sentences += flaws_in_words(self.flawed[:4])
        return ' '.join([*sentences, *batch_in_words(self.samples)])

    def details(self) -> dict[str, Any]:
        first = self.spikes[0]
        return dict(
            where=first.measure,
            value=first.value,
            usual=first.usual,
            terms=[first.name] if first.measure == 'loss' and first.name else [],
            module=next((one.name for one in self.spikes if one.measure == 'variance'), None),
            samples=as_event(self.samples),
            ranks=[self.rank],
        )


def describe_spikes(spikes: Sequence[Spike]) -> str:
    return ', and '.join(map(_describe, spikes))


def _describe(spike: Spike) -> str:
    times = f'{float(f"{spike.ratio:.2g}"):,.0f}' if spike.ratio < 1e9 else f'{spike.ratio:.1e}'
    if spike.measure == 'variance':
        return f'the running variance of {spike.name} leapt to {times} times its size'
    what = 'the loss' if spike.measure == 'loss' else "the gradients' norm"
    mostly = f' (mostly {spike.name})' * bool(spike.name)
    return f'{what} was {spike.value:.3g}{mostly}, {times} times the usual {spike.usual:.3g}'


def _suspicion(report: RankReport) -> tuple[bool, float, bool]:
    loss = max((spike.ratio for spike in report.spikes if spike.measure == 'loss'), default=0)
    return any(sample.flaws for sample in report.samples), loss, bool(report.spikes)
