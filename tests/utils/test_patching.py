from types import SimpleNamespace

import pytest

from mmoom.utils.patching import Interception


@pytest.mark.parametrize('order', [(0, 1), (1, 0)])
def test_interceptions_that_are_never_called_leave_nothing_in_any_order(order):
    model, both = SimpleNamespace(step=print), [Interception(), Interception()]
    for _ in range(2):
        for one in both:
            one.arm(model, 'step', lambda step: step())
        for index in order:
            both[index].disarm()
        assert model.step is print
