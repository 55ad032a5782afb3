"""What mmdet's train.py needs to run several processes on a CPU, and faults for one of them."""

from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import HOOKS, MODEL_WRAPPERS

# mmengine would choose a GPU for each rank, unless the group is there already.
torch.distributed.init_process_group('gloo')
torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024


@MODEL_WRAPPERS.register_module()
class CpuDDP(MMDistributedDataParallel):
    def __init__(self, module, device_ids):
        super().__init__(module, broadcast_buffers=False, bucket_cap_mb=0.05)


@HOOKS.register_module()
class LastRankFaults(Hook):
    """A NaN image in iteration 2, and failed allocations in 3 (forward) and 4 (backward).

    As the `reference`, it keeps iteration 2 from the model on every rank, and injects nothing.
    """

    def __init__(self, reference):
        self.reference, self.failure = reference, None

    def before_train(self, runner):
        runner.model.module.backbone.stage3.register_forward_hook(self._on_output)

    def before_train_iter(self, runner, batch_idx, data_batch):
        if self.reference and runner.iter == 1:
            runner.model.train_step = lambda *_, **__: vars(runner.model).pop('train_step') and {}
        if not self.reference and runner.rank == runner.world_size - 1:
            self.failure = {2: 'forward', 3: 'backward'}.get(runner.iter)
            if runner.iter == 1:
                data_batch['inputs'][0] = data_batch['inputs'][0] * float('nan')

    def after_train(self, runner):
        torch.save(
            runner.model.module.state_dict(), Path(runner.work_dir, f'rank{runner.rank}.pth')
        )

    def _on_output(self, module, args, output):
        if self.failure == 'forward':
            self._fail()
        if self.failure == 'backward':
            output.register_hook(self._fail)

    def _fail(self, *_):
        self.failure = None
        torch.empty(2**50, dtype=torch.uint8)
