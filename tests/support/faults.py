"""Hooks that inject faults from outside, and that make reference runs."""

from contextlib import ExitStack
from pathlib import Path

import torch
from mmengine.hooks import Hook

from mmoom.memory.tensor_meter import TensorMeter
from mmoom.oom.rescues.offload import Offloader
from mmoom.utils.patching import patched
from tests.support import devices


def inner(runner):
    return getattr(runner.model, 'module', runner.model)


def fail_allocation(*_):
    """A real error from the allocator of the tests' device."""
    size = 2**50 if devices.name() == 'cpu' else torch.cuda.mem_get_info()[1] + 1
    torch.empty(size, dtype=torch.uint8, device=devices.device())


class AroundStep(Hook):
    """Wraps the whole of each step, mmoom's part included. List it after mmoom's hooks."""

    priority = 'LOWEST'

    def __init__(self, phase='train'):
        self.phase = phase

    def around(self, runner, step, *args, **kwargs):
        raise NotImplementedError

    def _wrap(self, runner, phase):
        if phase != self.phase:
            return
        model = runner.model if phase == 'train' else inner(runner)
        step, patch = getattr(model, f'{phase}_step'), ExitStack()

        def wrapper(*args, **kwargs):
            patch.close()
            return self.around(runner, step, *args, **kwargs)

        patch.enter_context(patched(model, f'{phase}_step', wrapper))

    def before_train_iter(self, runner, **_):
        self._wrap(runner, 'train')

    def before_val_iter(self, runner, **_):
        self._wrap(runner, 'val')

    def before_test_iter(self, runner, **_):
        self._wrap(runner, 'test')


class Omit(AroundStep):
    """The reference for a skip: these iterations (from 0) never reach the model."""

    def __init__(self, iterations):
        super().__init__()
        self.iterations = set(iterations)
        self.has_gradients = False

    def around(self, runner, step, data, optim_wrapper):
        if runner.iter not in self.iterations:
            outputs = step(data, optim_wrapper=optim_wrapper)
            self.has_gradients = not optim_wrapper.should_update()
            return outputs
        optim_wrapper._inner_count += 1
        if optim_wrapper.should_update() and self.has_gradients:
            if runner.world_size > 1:
                average_gradients(runner.model)
            optim_wrapper.step()
            optim_wrapper.zero_grad()
            self.has_gradients = False
        return {}


def average_gradients(model):
    """A parameter that no rank used keeps having no gradient, as in DDP."""
    for parameter in model.parameters():
        users = torch.tensor(int(parameter.grad is not None), device=parameter.device)
        torch.distributed.all_reduce(users)
        if users:
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
            torch.distributed.all_reduce(parameter.grad.div_(torch.distributed.get_world_size()))


class Cap(AroundStep):
    """Counts the live bytes that steps allocate, and fails an allocation past `limit`."""

    def __init__(self, limit=float('inf'), phase='train'):
        super().__init__(phase)
        self.meter = TensorMeter(limit)

    def around(self, runner, step, *args, **kwargs):
        with self.meter:
            return step(*args, **kwargs)


class Peaks(AroundStep):
    """A CUDA device's allocated bytes: `between` steps, and at their `peak`."""

    peak = 0

    def around(self, runner, step, *args, **kwargs):
        self.between = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        outputs = step(*args, **kwargs)
        self.peak = max(self.peak, torch.cuda.max_memory_allocated())
        return outputs


class Offloading(AroundStep):
    """Every step offloads all that it can, also on the CPU, where that frees nothing."""

    moved = 0

    def around(self, runner, step, *args, **kwargs):
        offloader = Offloader(inner(runner))
        with offloader.applied(0):
            outputs = step(*args, **kwargs)
        self.moved += offloader.moved
        return outputs


class AtMost(Hook):
    """The model runs out of memory on more samples than this, unless it builds no graph."""

    def __init__(self, samples):
        self.samples = samples

    def before_train(self, runner):
        forward = inner(runner).forward

        def limited(inputs, *args, **kwargs):
            if torch.is_grad_enabled() and len(inputs) > self.samples:
                fail_allocation()
            return forward(inputs, *args, **kwargs)

        inner(runner).forward = limited


class AtMostInValidation(Hook):
    def __init__(self, samples):
        self.samples = samples

    def before_train(self, runner):
        forward = inner(runner).forward

        def limited(inputs, *args, **kwargs):
            if not inner(runner).training and len(inputs) > self.samples:
                fail_allocation()
            return forward(inputs, *args, **kwargs)

        inner(runner).forward = limited


class Inject(Hook):
    """Applies `change` to a module's output, or to that output's gradient, in chosen iterations.

    times: how often in each iteration, so that 1 makes a fault that passes.
    """

    def __init__(
        self, module, iterations, change, *, backward=False, times=float('inf'), rank=None
    ):
        self.module, self.iterations, self.change = module, iterations, change
        self.backward, self.times, self.rank = backward, times, rank
        self.left = self.fired = 0

    def before_train(self, runner):
        inner(runner).get_submodule(self.module).register_forward_hook(self._on_output)

    def before_train_iter(self, runner, **_):
        is_due = runner.iter in self.iterations and self.rank in (None, runner.rank)
        self.left = self.times if is_due else 0

    def _on_output(self, module, args, output):
        if not self.backward:
            return self._apply(output)
        if self.left and output.requires_grad:
            output.register_hook(self._apply)
        return None

    def _apply(self, value):
        if not self.left:
            return None
        self.left -= 1
        self.fired += 1
        return self.change(value)


def unreadable(samples):
    def load(packed):
        is_missing = packed['data_samples'].img_id in samples
        Path(packed['data_samples'].img_path if is_missing else __file__).read_bytes()
        return packed

    return dict(transforms=[load])


def to_nan(value):
    return value * float('nan')
