"""Send each call of a Runner's `train_step` through the guarded step."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.integrations.mmengine.file_names import take_metainfo
from mmoom.integrations.mmengine.loaders import Loaders
from mmoom.integrations.mmengine.logged_values import LoggedValues
from mmoom.integrations.mmengine.model_state import helpers_of
from mmoom.integrations.mmengine.runner import journal_of
from mmoom.integrations.mmengine.staged_step import StagedStep, updaters_of
from mmoom.integrations.mmengine.train_step import SkippedOutputs, TrainStep
from mmoom.step.guarded_step import GuardedStep
from mmoom.utils.patching import Interception
from mmoom.utils.torch_private import version


class StepGuard:
    """`after_error` is called when an error leaves the step, since mmengine then calls no hook."""

    def __init__(
        self,
        runner: Runner,
        step: GuardedStep,
        loaders: Loaders,
        logged: LoggedValues,
        after_error: Callable[[], None],
    ) -> None:
        self._runner, self._step, self._loaders = runner, step, loaders
        self._logged, self._after_error = logged, after_error
        self._helpers = helpers_of(runner.model)
        self._interception = Interception()
        self._reported: dict[str, int] = {}
        self._uses_wrapper = False

    def arm(self, data_batch: Any) -> None:
        self._loaders.follow()
        around = functools.partial(self._train_step, take_metainfo(data_batch))
        self._interception.arm(self._runner.model, 'train_step', around)

    def disarm(self) -> None:
        self._interception.disarm()

    def _train_step(
        self, metainfo: Any, train_step: Callable[..., Any], data: Any, optim_wrapper: OptimWrapper
    ) -> Any:
        runner, step = self._runner, self._step
        journal = journal_of(runner)
        batch = MMBatch(data, metainfo, runner.train_dataloader.dataset, self._loaders.unloaded())
        arguments = (
            runner.model,
            step.context.model,
            train_step,
            optim_wrapper,
            batch,
            self._helpers,
        )
        try:
            if step.context.has_several_optimizers:
                step.context.optimizer.follow(updaters_of(optim_wrapper.values()))
                outputs = step(StagedStep(*arguments))
            else:
                outputs = self._with_one_optimizer(TrainStep(*arguments))
        except BaseException:
            self._after_error()
            raise
        with journal.optional('correct the logged values'):
            self._logged.after_step(outputs)
        for name, count in step.counters().items():
            if count != self._reported.get(name):
                self._reported[name] = count
                runner.message_hub.update_scalar(f'train/{name}', count)
        return outputs

    def _with_one_optimizer(self, work: TrainStep) -> Any:
        versions = self._weight_versions()
        outputs = self._step(work)
        self._uses_wrapper |= work.stepped_wrapper
        update_due = work.closes_window and not isinstance(outputs, SkippedOutputs)
        if update_due and not self._uses_wrapper and versions != self._weight_versions():
            raise self._step.context.journal.stop(
                'unsupported',
                f'{type(work.unwrapped).__name__}.train_step changed the weights '
                "behind its optim_wrapper, where mmoom can't check the update. Call "
                'optim_wrapper.update_params(loss) instead.',
            )
        return outputs

    def _weight_versions(self) -> list[int]:
        return [] if self._uses_wrapper else list(map(version, self._step.context.parameters()))
