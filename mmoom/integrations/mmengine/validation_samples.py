"""Leave bad samples out of a validation, and count each of the others exactly once."""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Callable, Sequence
from weakref import WeakKeyDictionary

from mmengine.runner import Runner

from mmoom.batch.samples import Sample, as_event
from mmoom.data.loading import Collate, unpack
from mmoom.data.messages import CHECK_ADVICE, account_of
from mmoom.integrations.mmengine.joined_results import Coverage, evaluate_without, obstacle_to
from mmoom.integrations.mmengine.runner import journal_of, peers_of
from mmoom.integrations.mmengine.steering import is_comparable, steering_hooks
from mmoom.nonfinite.policy import SkipOptions
from mmoom.step.skip_limit import SkipLimit
from mmoom.utils.patching import Interception, patched, patched_method

_COUNT = 'scored_samples'
_OF_RUNNER: WeakKeyDictionary[Runner, ValidationSamples] = WeakKeyDictionary()


@dataclass
class _Places:
    """For each place of a batch, its sample if that is bad. Memory pinning leaves it unchanged."""

    bad: list[Sample | None]


@dataclass
class Placing:
    """Goes around a `Collate`, which doesn't say where in the batch its bad samples were."""

    collate: Callable[[Any], Any]

    def __call__(self, items: Any) -> Any:
        if type(items) is not list:  # the dataset has made the batch, so its length is unknown
            return self.collate(items)
        return [self.collate(items), _Places(list(map(_unloaded, items)))]


def without_places(fetched: Any) -> tuple[Any, list[Sample | None]]:
    """Workers that were started before the hooks send a plain batch, which has no places."""
    is_placed = type(fetched) is list and len(fetched) == 2 and type(fetched[1]) is _Places
    return (fetched[0], fetched[1].bad) if is_placed else (fetched, [])


def validation_samples_of(runner: Runner) -> ValidationSamples | None:
    return _OF_RUNNER.get(runner)


class ValidationSamples:
    """Lasts for a training run. `is_counting` from a validation's start until its scores exist."""

    def __init__(self, runner: Runner, skip: SkipOptions, cleanup: ExitStack) -> None:
        self.is_counting = False
        self._runner = runner
        self._limit = SkipLimit(skip.max_consecutive, skip.max_share)
        self._places: list[Sample | None] = []
        self._last_batch = range(0)
        self._batches, self._most_batches, self._has_lost_count = 0, sys.maxsize, False
        self._coverage: Coverage | None = None
        self._may_steer, self._is_in_hook = True, False
        self._armed = ExitStack()
        _OF_RUNNER[runner] = self
        cleanup.callback(_OF_RUNNER.pop, runner, None)
        cleanup.callback(self.end)

    def begin(self) -> None:
        self.end()
        self._close_batch()
        self.is_counting, self._has_lost_count, self._places, self._batches = True, False, [], 0
        with suppress(AttributeError, TypeError):  # a stream has no length
            self._most_batches = len(self._runner.val_loop.dataloader)
        evaluator = getattr(self._runner.val_loop, 'evaluator', None)
        if hasattr(evaluator, 'evaluate'):
            self._arm(evaluator, 'evaluate', self._evaluate)
        elif evaluator is not None:  # the loop scores in its own way, so it must get every sample
            self._has_lost_count = True
        call_hook = functools.partial(self._call_hook, self._runner.call_hook)
        self._armed.enter_context(patched_method(self._runner, 'call_hook', call_hook))
        for hook in steering_hooks(self._runner):
            self._arm(hook, 'after_val_epoch', self._steer)

    def end(self) -> None:
        self.is_counting = False
        self._armed.close()

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        while (batch := self._loaded_part(fetch())) is None:
            pass
        return batch

    def leave_out(self, bad: dict[int, Sample]) -> None:
        """By their rows in the batch that was fetched last."""
        loaded = [place for place in self._last_batch if self._places[place] is None]
        for row, sample in bad.items():
            self._places[loaded[row]] = sample
        self._report(list(bad.values()), is_new=len(loaded) == len(self._last_batch))

    def can_leave_out(self, rows: int) -> bool:
        """Is a batch of this many rows the one that was fetched last?"""
        loaded = sum(self._places[place] is None for place in self._last_batch)
        return self.is_counting and not self._has_lost_count and loaded == rows

    def _arm(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        interception = Interception()
        interception.arm(owner, name, around)
        self._armed.callback(interception.disarm)

    def _call_hook(self, call_hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A batch that a hook takes from the loader is not scored."""
        with patched(self, '_is_in_hook', True):
            return call_hook(*args, **kwargs)

    def _loaded_part(self, fetched: Any) -> Any:
        batch, places = without_places(fetched)
        loaded, bad = unpack(batch)
        is_scored = self.is_counting and not self._is_in_hook
        if is_scored:  # more batches than the loader has are of more than one pass
            self._has_lost_count |= not places or self._batches >= self._most_batches
        if self._has_lost_count and is_scored:
            bad = bad or list(filter(None, self._places))
        if bad and (self._has_lost_count or not is_scored):
            message = f"A sample can't be loaded. {account_of(bad)} {CHECK_ADVICE}"
            raise journal_of(self._runner, 'val').stop('data', message, samples=as_event(bad))
        if is_scored:
            self._close_batch()
            self._last_batch = range(len(self._places), len(self._places) + len(places))
            self._places += places
            self._batches += 1
            if bad:
                self._report(bad, is_new=True)
        return loaded

    def _close_batch(self) -> None:
        """A batch is known to be sound only once the metrics have taken it."""
        if self._last_batch and not any(self._places[place] for place in self._last_batch):
            self._limit.add(lost=False)
        self._last_batch = range(0)

    def _report(self, bad: Sequence[Sample], is_new: bool) -> None:
        """`is_new`: their batch has not been counted yet."""
        journal = journal_of(self._runner, 'val', self._batches - 1)
        if is_new:
            self._limit.add(lost=True)
        for sample in bad:
            sample.rank = journal.rank
        account, samples = account_of(bad), as_event(bad)
        if excess := self._limit.excess():
            message = f'Validation stopped, since {excess} had a bad sample. {account}'
            raise journal.stop('data', f'{message} {CHECK_ADVICE}', samples=samples)
        message = f'validation goes on without a bad sample. {account}'
        level = journal.visible_level
        journal.record('data', 'leave_out', message, level, samples=samples)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._settle()
        loop, coverage = self._runner.val_loop, self._coverage
        if coverage is not None:
            metrics = evaluate_without(coverage, loop.evaluator, evaluate)
        else:
            metrics = evaluate(*args, **kwargs)
        # The log repeats a scalar's last value, so one that was given once is always given.
        is_logged = coverage is not None or f'val/{_COUNT}' in self._runner.message_hub.log_scalars
        if is_logged and metrics:  # save_best='auto' takes the first of them
            metrics[_COUNT] = coverage.scored if coverage else len(loop.dataloader.dataset)
        return metrics

    def _steer(self, after_val_epoch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._settle()
        if self._may_steer:
            after_val_epoch(*args, **kwargs)

    def _settle(self) -> None:
        """Every rank comes here, and takes the same decision."""
        if not self.is_counting:
            return
        self.is_counting, self._coverage = False, None
        runner, peers = self._runner, peers_of(self._runner)
        journal, loop = journal_of(runner, 'val', self._batches - 1), runner.val_loop
        if not peers.highest(any(self._places))[0]:
            self._may_steer = is_comparable(runner, None)
            return
        coverage = Coverage(peers.gather(self._places), len(loop.dataloader.dataset), peers.rank)
        obstacle = obstacle_to(coverage, getattr(loop, 'evaluator', None), peers)
        if obstacle:
            message = f'Validation stopped, since {obstacle}. {account_of(coverage.bad)}'
            raise journal.stop('data', f'{message} {CHECK_ADVICE}', samples=as_event(coverage.bad))
        self._coverage = coverage
        self._may_steer = is_comparable(runner, coverage)
        message = f'these scores are of {coverage.scored:,} of the {coverage.size:,} samples.'
        if not self._may_steer:
            message += (
                ' Earlier scores were of other samples, so these pick no best checkpoint, and '
                'steer no scheduler and no early stopping.'
            )
        details: dict[str, Any] = dict(scored=coverage.scored, total=coverage.size)
        journal.record('data', 'partial_score', message, steers=self._may_steer, **details)


def _unloaded(item: Any) -> Sample | None:
    return next(iter(unpack(Collate(list)([item])).unloaded), None)
