"""Count how often the host waits for the device, and how often it calls foreach kernels."""

import warnings
from contextlib import ExitStack, contextmanager

import torch
from mmengine.hooks import Hook

from mmoom.utils.patching import entered, patched
from mmoom.utils.torch_private import OperatorMode
from tests.support import devices

_WAITING_OPERATORS = ('_local_scalar_dense', 'nonzero', 'equal', 'is_nonzero', 'masked_select')


@contextmanager
def counted(counts):
    """Append the block's count to `counts`. On the CPU, count the calls that would wait."""
    with _reported_by_cuda() if devices.name() != 'cpu' else _waiting_calls() as syncs:
        yield
    counts.append(len(syncs))


@contextmanager
def foreach_calls(counts):
    """Append the block's count to `counts`. On a GPU, each launches at least one kernel."""
    calls = []

    def counting(function):
        return lambda *args, **kwargs: calls.append(function) or function(*args, **kwargs)

    names = [name for name in vars(torch) if name.startswith('_foreach_')]
    with entered(patched(torch, name, counting(getattr(torch, name))) for name in names):
        yield
    counts.append(len(calls))


class EachIteration(Hook):
    """`counts` has one for each iteration, with all its hooks."""

    def __init__(self, counted=counted):
        self.counts, self._counted = [], counted

    def before_train(self, runner):
        run_iter = runner.train_loop.run_iter

        def counting(*args):
            with self._counted(self.counts):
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
