from collections import namedtuple

import numpy as np
import pytest
import torch

from mmoom import TrainingStopped, split_on_oom
from tests.support import faults

pytestmark = pytest.mark.usefixtures('tensors_on_device')
Pair = namedtuple('Pair', 'first second')


def fitting_only(most, function, sizes=None):
    def limited(rows, *args, **kwargs):
        (sizes if sizes is not None else []).append(len(rows))
        if len(rows) > most:
            faults.fail_allocation()
        return function(rows, *args, **kwargs)

    return split_on_oom(limited)


@pytest.mark.parametrize('most', [1, 3, 7])
@pytest.mark.parametrize(
    'function',
    [
        lambda x, mask, scale: x * mask * scale,
        lambda x, mask, scale: (x.cpu().numpy(), None),
        lambda x, mask, scale: dict(scores=x, levels=[x[:, :1], x[:, :2], x[:, :3], x, x]),
        lambda x, mask, scale: [dict(boxes=row[row > 9]) for row in x],
        lambda x, mask, scale: Pair(x, mask),
    ],
)
def test_the_parts_results_are_joined_to_the_wholes(function, most):
    x = torch.arange(28.0).view(7, 4)
    whole, joined = (f(x, x > 3, scale=2) for f in (function, fitting_only(most, function)))
    assert type(joined) is type(whole)
    torch.testing.assert_close(joined, whole, rtol=0, atol=0)


def test_a_list_of_prompts_is_split_and_the_split_is_remembered():
    sizes, prompts = [], [f'a photo of {index}' for index in range(8)]
    encode = fitting_only(4, lambda texts: np.array([len(text) for text in texts]), sizes)
    assert encode(prompts).tolist() == encode(prompts).tolist() == [12] * 8
    assert sizes == [8, 4, 4, 4, 4]


@pytest.mark.parametrize('function', [lambda x: x.mean(), lambda x: [x]])
def test_results_that_might_be_joined_wrongly_are_refused(function):
    with pytest.raises(TrainingStopped, match="isn't clear how to join"):
        fitting_only(1, function)(torch.ones(2, 3))


def test_other_errors_pass_unchanged():
    with pytest.raises(ZeroDivisionError):
        split_on_oom(lambda x: 1 / 0)(torch.ones(2))
