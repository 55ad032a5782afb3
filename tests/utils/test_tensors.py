import math

import pytest
import torch

from mmoom.utils.tensors import total_norm
from tests.support import devices

pytestmark = pytest.mark.usefixtures('tensors_on_device')


def test_the_norms_of_tensors_of_any_type_and_shape_add_up():
    tensors = [
        torch.tensor(-2.0),
        torch.tensor([3.0]),  # vectors of one type count as one tensor
        torch.tensor([4.0]),
        torch.full((2, 2), 0.5, dtype=torch.float64),
        torch.full((4, 2, 2), 1.0, dtype=torch.bfloat16),
        torch.full((2, 2), 3.0, device='cpu'),
    ]
    assert total_norm(tensors, devices.device()) == 2 + 5 + 1 + 4 + 6
    assert total_norm([], devices.device()) == 0
    for one in tensors:
        assert math.isnan(total_norm([*tensors, one * math.nan], devices.device()))
