"""The guarded step of one Runner, which its hooks share."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable, Sequence

from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from mmoom.distributed.ddp import replicas_for
from mmoom.guarded_run import guarded_step, skip_options
from mmoom.integrations.mmengine.batch import MMBatch
from mmoom.integrations.mmengine.checkpoint import save_rescue_checkpoint
from mmoom.integrations.mmengine.file_names import take_metainfo
from mmoom.integrations.mmengine.loaders import Loaders
from mmoom.integrations.mmengine.logged_peak import logging_true_peaks
from mmoom.integrations.mmengine.logged_values import LoggedValues
from mmoom.integrations.mmengine.model_state import helpers_of, unwrapped
from mmoom.integrations.mmengine.runner import averages_of, journal_of, peers_of
from mmoom.integrations.mmengine.scene import Scene
from mmoom.integrations.mmengine.train_step import SkippedOutputs, TrainStep
from mmoom.integrations.mmengine.unsupported import refuse_unguardable
from mmoom.step.context import RunContext
from mmoom.utils.patching import Interception
from mmoom.utils.torch_private import version


class Session:
    """Lasts from `before_train` until `after_train`, or until an error ends the training."""

    def __init__(self, runner: Runner, options: Sequence[Any]) -> None:
        refuse_unguardable(runner)
        self._runner = runner
        self._interception = Interception()
        self._reported: dict[str, int] = {}
        self._logged = LoggedValues(runner)
        self._uses_wrapper = False
        self._helpers = helpers_of(runner.model)
        with ExitStack() as cleanup:
            replicas = replicas_for(runner.model, peers_of(runner))
            cleanup.callback(replicas.close)
            cleanup.callback(self._interception.disarm)
            cleanup.enter_context(logging_true_peaks(runner))
            context = RunContext(
                unwrapped(runner.model),
                runner.optim_wrapper.optimizer,
                journal_of(runner),
                replicas,
                scaler=getattr(runner.optim_wrapper, 'loss_scaler', None),
                save=lambda: save_rescue_checkpoint(runner, f'mmoom_iter_{runner.iter}.pth'),
                averages=averages_of(runner),
            )
            self.step = guarded_step(context, options, Scene(runner), self._logged)
            self._loaders = Loaders(runner, skip_options(options), cleanup)
            self._cleanup = cleanup.pop_all()

    def arm(self, data_batch: Any) -> None:
        around = functools.partial(self._train_step, take_metainfo(data_batch))
        self._interception.arm(self._runner.model, 'train_step', around)

    def close(self) -> None:
        self._cleanup.close()

    def _train_step(
        self, metainfo: Any, train_step: Callable[..., Any], data: Any, optim_wrapper: OptimWrapper
    ) -> Any:
        runner = self._runner
        journal = journal_of(runner)
        batch = MMBatch(data, metainfo, runner.train_dataloader.dataset, self._loaders.unloaded())
        model = self.step.context.model
        work = TrainStep(runner.model, model, train_step, optim_wrapper, batch, self._helpers)
        versions = self._weight_versions()
        try:
            outputs = self.step(work)
            self._uses_wrapper |= work.stepped_wrapper
            update_due = work.closes_window and not isinstance(outputs, SkippedOutputs)
            if update_due and not self._uses_wrapper and versions != self._weight_versions():
                raise journal.stop(
                    'unsupported',
                    f'{type(model).__name__}.train_step changed the weights '
                    "behind its optim_wrapper, where mmoom can't check the update. Call "
                    'optim_wrapper.update_params(loss) instead.',
                )
        except BaseException:
            self.step.conclude_after_error()
            self.close()  # `after_train` won't be called
            raise
        with journal.optional('correct the logged values'):
            self._logged.after_step(outputs)
        for name, count in self.step.counters().items():
            if count != self._reported.get(name):
                self._reported[name] = count
                runner.message_hub.update_scalar(f'train/{name}', count)
        return outputs

    def _weight_versions(self) -> list[int]:
        return [] if self._uses_wrapper else list(map(version, self.step.context.parameters()))
