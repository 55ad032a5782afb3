import functools
from types import SimpleNamespace

import pytest
import torch

from mmoom.utils.patching import Interception, wrapped_forwards


@pytest.mark.parametrize('order', [(0, 1), (1, 0)])
def test_interceptions_that_are_never_called_leave_nothing_in_any_order(order):
    model, both = SimpleNamespace(step=print), [Interception(), Interception()]
    for _ in range(2):
        for one in both:
            one.arm(model, 'step', lambda step: step())
        for index in order:
            both[index].disarm()
        assert model.step is print


def test_a_forward_that_the_model_itself_replaces_or_deletes_stays_so():
    """Transformers does that in `train()`, to switch between a layer's kernels."""
    modules = {name: torch.nn.Identity() for name in ('deleted', 'replaced', 'wrapped', 'kept')}
    modules['replaced'].forward = lambda value: 'old'
    with wrapped_forwards(modules, lambda *_: 'ours'):
        del modules['deleted'].forward
        modules['replaced'].forward = lambda value: 'new'
        modules['wrapped'].forward = functools.partial(modules['wrapped'].forward)
        assert modules['wrapped'](1) == modules['kept'](1) == 'ours'
    assert [module(1) for module in modules.values()] == [1, 'new', 1, 1]
    assert 'forward' not in vars(modules['kept'])
