"""Hooks that a training process imports, to cap and observe it from outside mmoom."""

import json
import resource
import sys
from pathlib import Path

from mmengine.hooks import Hook
from mmengine.registry import HOOKS


def status_bytes(field):
    lines = Path('/proc/self/status').read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f'{field}:'))


@HOOKS.register_module()
class DataLimitHook(Hook):
    """After a first step to warm up, allows `room` more bytes. Without it, measures a step's."""

    def __init__(self, room=None):
        self.room = room

    def before_train_iter(self, runner, **_):
        if runner.iter != 1:
            return
        if self.room is None:
            self.resting = status_bytes('VmSize')
        else:
            limit = status_bytes('VmData') + self.room
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    def after_train_iter(self, runner, **_):
        if self.room is None and runner.iter >= 1:
            Path(runner.work_dir, 'step_bytes').write_text(
                str(status_bytes('VmPeak') - self.resting)
            )


@HOOKS.register_module()
class OriginsHook(Hook):
    """Notes the files that mmoom's modules and torch came from."""

    def after_train(self, runner):
        names = [name for name in sys.modules if name.split('.')[0] == 'mmoom' or name == 'torch']
        origins = {name: sys.modules[name].__file__ for name in names}
        Path(runner.work_dir, 'origins.json').write_text(json.dumps(origins))
