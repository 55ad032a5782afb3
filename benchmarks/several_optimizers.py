"""What the copy of the weights and the optimizers' state costs, for mmagic's GANs at full width.

Guarded and stock steps take turns in one run. Times are this process's own CPU time.
"""

import statistics
import tempfile
import time
from typing import Any
from unittest import mock

from mmoom.rollback import updates
from mmoom.utils.tensors import bytes_of
from tests.support import faults, mmagic_gans
from tests.support.runs import ALL_HOOKS, DIVERGENCE

BATCHES = dict(dcgan=16, srgan=2, pix2pix=1)
WARM_UP, PAIRS = 4, 5
MIB = 2**20


class Turns(faults.AroundStep):
    def __init__(self) -> None:
        super().__init__()
        self.seconds = {True: [], False: []}  # by whether the step was guarded
        self.copying, self.copied = [], 0

    def around(self, runner: Any, step: Any, data: Any, optim_wrapper: Any) -> Any:
        is_guarded = runner.iter < WARM_UP or runner.iter % 2 == 0
        step = step if is_guarded else type(runner.model).train_step.__get__(runner.model)
        copy, seconds, sizes = updates._Values.__init__, [], []

        def timed_copy(values: Any, *args: Any, **kwargs: Any) -> None:
            start = time.process_time()
            copy(values, *args, **kwargs)
            seconds.append(time.process_time() - start)
            sizes.append(values.size)

        with mock.patch.object(updates._Values, '__init__', timed_copy):
            start = time.process_time()
            outputs = step(data, optim_wrapper=optim_wrapper)
            total = time.process_time() - start
        if runner.iter >= WARM_UP:
            self.seconds[is_guarded].append(total)
            if is_guarded:
                self.copying.append(sum(seconds))
                self.copied = sum(sizes)
        return outputs


def main() -> None:
    rows = []
    for name, batch in BATCHES.items():
        turns = Turns()
        with tempfile.TemporaryDirectory() as folder:
            settings = dict(iters=WARM_UP + 2 * PAIRS, work_dir=folder, log_level='ERROR')
            hooks = [*ALL_HOOKS, DIVERGENCE, turns]
            run = mmagic_gans.train(name, hooks, is_narrowed=False, batch=batch, **settings)
        guarded, stock = (statistics.median(turns.seconds[one]) for one in (True, False))
        weights, copying = bytes_of(list(run.model.parameters())), statistics.median(turns.copying)
        rows.append(
            f'| {name} | {batch} | {weights / MIB:.0f} | {turns.copied / MIB:.0f} | {stock:.2f} '
            f'| {copying / stock:.1%} | {guarded / stock:.2f} |'
        )
    print('| Model | Batch | Weights, MiB | Copy, MiB | Stock step, s | Copying | Guarded step |')
    print('|---' * 7 + '|', *rows, sep='\n')


if __name__ == '__main__':
    main()
