"""Sends a signal to the whole job in the iteration that KILL names, as in `SIGTERM 5`."""

import os
import signal

from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class KillerHook(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        name, _, iteration = os.environ.get('KILL', '').partition(' ')
        if iteration == str(runner.iter + 1):
            os.killpg(0, getattr(signal, name))
