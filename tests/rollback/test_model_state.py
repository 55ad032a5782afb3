"""A helper is rolled back to its state at the start of this step, not of an earlier one."""

import copy
from types import SimpleNamespace

import pytest
import torch

from mmoom.rollback.model_state import ModelState


def state_with(helper):
    model = torch.nn.Linear(1, 1)
    state = ModelState(model, torch.optim.SGD(model.parameters(), lr=0.1))
    state.find_owners(variables=(), helpers=[helper])
    for _ in range(2):
        state.note_commit(has_updated=True)
    return state


def settings(**more):
    return SimpleNamespace(rate=0.5, sizes=[1, 2], more=[3], table=dict(inner=[4]), **more)


@pytest.mark.parametrize(
    'change',
    [
        lambda helper: setattr(helper, 'rate', 0.25),
        lambda helper: setattr(helper, 'new', 1),
        lambda helper: delattr(helper, 'rate'),
        lambda helper: helper.sizes.reverse(),
        lambda helper: helper.more.insert(0, helper.sizes.pop()),
        lambda helper: helper.table['inner'].append(5),
        lambda helper: helper.table.update(renamed=helper.table.pop('inner')),
    ],
)
def test_a_change_between_steps_survives_a_rollback(change):
    helper = settings()
    state = state_with(helper)
    state.copy()
    change(helper)
    expected, saved = copy.deepcopy(helper), state.copy()
    helper.sizes.clear()
    helper.rate = None
    saved.restore()
    assert helper == expected


def test_values_that_change_in_place_are_copied_in_every_step():
    helper = settings(sums=torch.zeros(1))
    state = state_with(helper)
    state.copy()
    helper.sums += 1
    saved = state.copy()
    helper.sums += 1
    saved.restore()
    assert helper.sums == 1


def test_a_copy_that_gave_up_on_new_hooks_is_not_used_again():
    helper = torch.nn.Dropout(0.5)
    state = state_with(helper)
    saved = state.copy()
    hook = helper.register_forward_hook(print)
    saved.restore()
    hook.remove()
    saved = state.copy()
    helper.p = 0.1
    saved.restore()
    assert helper.p == 0.5
