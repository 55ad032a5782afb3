"""Count how often the host waits for the device."""

import warnings
from contextlib import ExitStack, contextmanager

import torch
from mmengine.hooks import Hook

from mmoom.utils.patching import patched
from mmoom.utils.torch_private import OperatorMode
from tests.support import devices

_WAITING_OPERATORS = ('_local_scalar_dense', 'nonzero', 'equal', 'is_nonzero', 'masked_select')


@contextmanager
def counted(counts):
    """Append the block's count to `counts`. On the CPU, count the calls that would wait."""
    with _reported_by_cuda() if devices.name() != 'cpu' else _waiting_calls() as syncs:
        yield
    counts.append(len(syncs))


class EachIteration(Hook):
    """`counts` has one for each iteration, with all its hooks."""

    def __init__(self):
        self.counts = []

    def before_train(self, runner):
        run_iter = runner.train_loop.run_iter

        def counting(*args):
            with counted(self.counts):
                run_iter(*args)

        runner.train_loop.run_iter = counting


@contextmanager
def _reported_by_cuda():
    syncs = []
    with ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter('always')
        torch.cuda.set_sync_debug_mode('warn')
        stack.callback(torch.cuda.set_sync_debug_mode, 'default')
        yield syncs
    syncs += [one for one in caught if 'called a synchronizing' in str(one.message)]


@contextmanager
def _waiting_calls():
    calls, tolist = [], torch.Tensor.tolist

    class Operators(OperatorMode):
        def dispatch(self, operator, args, kwargs):
            if operator.__name__.split('.')[0] in _WAITING_OPERATORS:
                calls.append(operator)
            return operator(*args, **kwargs)

    def counted_tolist(tensor):
        calls.append(tolist)
        return tolist(tensor)

    with Operators(), patched(torch.Tensor, 'tolist', counted_tolist):
        yield calls
