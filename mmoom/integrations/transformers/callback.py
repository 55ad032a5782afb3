"""GuardCallback, for Hugging Face's Trainer."""

from __future__ import annotations

import os
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from mmoom.integrations.pytorch.callback import Guarding, session_for
from mmoom.integrations.transformers import private
from mmoom.integrations.transformers.training import Training
from mmoom.integrations.transformers.unsupported import refuse_unguardable


class GuardCallback(Guarding, TrainerCallback, ExportableState):
    """Guards a `transformers.Trainer` against NaNs, spikes, a lack of memory and leaks.

    It takes the arguments of `mmoom.Guard`, but for those that the Trainer has itself.
    """

    _run: Training | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Refuse now what can be known now, before an engine is set up."""
        refuse_unguardable(private.trainer_of(self))
        if self._settings.ema is not None and args.restore_callback_states_from_checkpoint:
            raise ValueError(
                'With restore_callback_states_from_checkpoint, the Trainer builds GuardCallback '
                "anew from the checkpoint, which can't hold its ema. Leave out one of the two: "
                "mmoom's state is restored in any case."
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close()
        trainer = private.trainer_of(self)
        refuse_unguardable(trainer)
        private.require_known_version(trainer)
        settings, scaler = self._settings_in(args.output_dir), trainer.accelerator.scaler
        session = session_for(settings, trainer, trainer.model_wrapped, trainer.optimizer, scaler)
        # Without this entry, as after resuming a run that had no mmoom, the next save would fail.
        stored = state.stateful_callbacks.setdefault(type(self).__name__, {})
        session.journal.iteration = state.global_step * args.gradient_accumulation_steps
        if state.global_step and 'mmoom' in stored:
            session.load_state_dict(stored['mmoom'])
        self._run = Training(trainer, session)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run is not None:
            self._run.session.run.summarise()
        self._close()

    def state(self) -> dict[str, Any]:
        """The Trainer keeps it in each checkpoint's trainer_state.json."""
        arguments = {name: one for name, one in vars(self._settings).items() if name != 'ema'}
        arguments['log_dir'] = arguments['log_dir'] and os.fspath(arguments['log_dir'])
        state = dict(args=arguments, attributes={})
        if self._run is not None:
            state['mmoom'] = self._run.session.state_dict()
        return state

    def _close(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None
