"""Score a validation that lacks some samples.

mmengine interleaves the ranks' results, and cuts off the sampler's padding at the end. So each
sample that is left out must keep its place until then.
"""

from __future__ import annotations

from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, Callable, Sequence

from mmengine.evaluator import BaseMetric, Evaluator

from mmoom.batch.samples import Sample
from mmoom.distributed.peers import Peers
from mmoom.integrations.mmengine.ground_truth import narrowed, needs_every_sample
from mmoom.utils.patching import patched


class _Gap:
    """Stands in the results for a sample that was left out."""


class Coverage:
    """`bad` and `scored` are of all ranks, without padding. `own` has this rank's places.

    `positions` are those of the bad samples among all.
    """

    def __init__(self, everyones: Sequence[Sequence[Sample | None]], size: int, rank: int) -> None:
        rows = zip_longest(*everyones, fillvalue=_Gap)
        places: list[Any] = [place for row in rows for place in row if place is not _Gap]
        self.size, self.is_padded = size, len(places) > size
        self.positions = [at for at, place in enumerate(places[:size]) if place is not None]
        self.bad: list[Sample] = [places[at] for at in self.positions]
        self.scored = len(places[:size]) - len(self.bad)
        self.own = everyones[rank]
        self.ranks, self.longest = len(everyones), max(map(len, everyones))


def obstacle_to(coverage: Coverage, evaluator: Any, peers: Peers) -> str | None:
    """Why the other samples can't be scored exactly once. Every rank must call it."""
    if not coverage.scored:
        return 'no sample is left to score'
    if evaluator is None:
        return None
    by_position = "may find its samples by their positions, so it can't do without one"
    if getattr(type(evaluator), 'evaluate', None) is not Evaluator.evaluate:
        return f'{type(evaluator).__name__} has its own `evaluate`, which {by_position}'
    for metric in evaluator.metrics:
        if peers.highest(needs_every_sample(metric))[0]:  # only rank 0 may have built it
            return (
                f'{type(metric).__name__} holds the ground truth of all samples, so it could take '
                'one that is left out for a miss'
            )
    loaded = coverage.own.count(None)
    for metric in evaluator.metrics if peers.size > 1 else ():
        if getattr(type(metric), 'evaluate', None) is not BaseMetric.evaluate:
            return f'{type(metric).__name__} has its own `evaluate`, which {by_position}'
        count = len(metric.results)
        if peers.highest(count != loaded if coverage.is_padded else count > coverage.longest)[0]:
            return (
                f"{type(metric).__name__} doesn't keep one result for each sample, so the ranks' "
                "results can't be joined without one"
            )
    return None


def evaluate_without(coverage: Coverage, evaluator: Any, evaluate: Callable[[int], Any]) -> Any:
    with ExitStack() as stack:
        for metric in evaluator.metrics:
            stack.enter_context(narrowed(metric))
        if coverage.ranks == 1:
            return evaluate(coverage.scored)
        for metric in evaluator.metrics:
            if len(metric.results) == coverage.own.count(None):
                results = iter(list(metric.results))
                metric.results[:] = [_Gap() if bad else next(results) for bad in coverage.own]
            # mmengine 0.7 cuts every rank's results to the length of the shortest.
            metric.results += [_Gap()] * (coverage.longest - len(metric.results))
            stack.enter_context(patched(metric, 'compute_metrics', _past_gaps(metric)))
        return evaluate(coverage.size if coverage.is_padded else coverage.longest * coverage.ranks)


def _past_gaps(metric: BaseMetric) -> Callable[[list[Any]], Any]:
    compute = metric.compute_metrics
    return lambda results: compute([one for one in results if type(one) is not _Gap])
