"""Reading many scalars with one host sync."""

import pytest
import torch

from mmoom.step.monitor import Check, run_checks

pytestmark = pytest.mark.usefixtures('tensors_on_device')


def test_a_check_that_others_share_is_judged_once_and_first():
    seen = []
    shared = Check([torch.tensor(1.0), torch.tensor(2.0)], seen.append)
    run_checks([Check([torch.tensor(n)], seen.append, after=[shared]) for n in (3.0, 4.0)])
    assert seen == [[1, 2], [3], [4]]
