"""GuardCallback, for Lightning's Trainer."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

from mmoom.integrations.lightning import private
from mmoom.integrations.lightning.fitting import Fitting
from mmoom.integrations.lightning.unsupported import refuse_unguardable
from mmoom.integrations.pytorch.callback import Guarding, session_for


def _callback_classes() -> list[type]:
    """Lightning comes as two packages, and the Trainer of each takes only its own callbacks."""
    packages = ('lightning.pytorch', 'pytorch_lightning')
    installed = [name for name in packages if find_spec(name.partition('.')[0])]
    return [importlib.import_module(name).Callback for name in installed or packages[:1]]


class GuardCallback(Guarding, *_callback_classes()):  # type: ignore[misc]
    """Guards a Lightning `Trainer` against NaNs, spikes, a lack of memory and leaks.

    It takes the arguments of `mmoom.Guard`, but for those that the Trainer has itself.
    """

    _run: Fitting | None = None
    _stored: dict[str, Any] | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == 'fit':
            refuse_unguardable(trainer, pl_module)
            private.require_known_version(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._close()
        if not trainer.global_step:  # this callback may have served another trainer
            self._stored = None
        # Not `trainer.log_dir`, which may be a logger's own store, such as MLflow's.
        folder = getattr(trainer.logger, 'log_dir', None) or trainer.default_root_dir
        self._run_settings = self._settings_in(str(folder))
        self._start(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._run is not None and self._run.optimizer is not trainer.optimizers[0]:
            self._close()
            self._start(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.session.run.summarise()
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def state_dict(self) -> dict[str, Any]:
        return self._run.session.state_dict() if self._run else self._stored or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict

    def _start(self, trainer: Any) -> None:
        optimizer, scaler = trainer.optimizers[0], getattr(trainer.precision_plugin, 'scaler', None)
        session = session_for(
            self._run_settings, trainer, trainer.strategy.model, optimizer, scaler
        )
        session.journal.iteration = private.batches_done(trainer)
        if self._stored:
            session.load_state_dict(self._stored)
        self._run = Fitting(trainer, self, session)

    def _close(self, error: BaseException | None = None) -> None:
        if self._run is not None:
            self._stored = self.state_dict()
            self._run.close(error)
            self._run = None
