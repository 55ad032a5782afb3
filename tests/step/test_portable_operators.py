"""mmengine picks Apple's MPS on a Mac, so a healthy step may add only operators that it has."""

from pathlib import Path

import pytest
import torchgen
import yaml

from mmoom.utils.torch_private import OperatorMode
from tests.support.runs import ALL_HOOKS, DIVERGENCE

TABLE = Path(torchgen.__file__).parent / 'packaged/ATen/native/native_functions.yaml'


class Operators(OperatorMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def dispatch(self, operator, args, kwargs):
        self.names.add(operator.__name__.replace('.default', ''))
        return operator(*args, **kwargs)


@pytest.mark.only_on('cpu', reason='the CPU stands in for any device but CUDA')
def test_a_healthy_step_adds_no_operator_that_mps_lacks(train):
    table = yaml.load(TABLE.read_text(), getattr(yaml, 'CSafeLoader', yaml.SafeLoader))
    entries = {entry['func'].partition('(')[0]: entry for entry in table}

    def has_kernel(name):
        entry = entries.get(name, {})
        keys, delegate = ' '.join(entry.get('dispatch', ())), entry.get('structured_delegate')
        return (
            'MPS' in keys or 'Composite' in keys or (has_kernel(delegate) if delegate else not keys)
        )

    def operators(hooks):
        seen = Operators()
        with seen:
            train('toy', hooks, iters=12, optim=dict(accumulative_counts=2))
        return seen.names

    added = operators([*ALL_HOOKS, DIVERGENCE]) - operators([])
    assert added and sorted(name for name in added if not has_kernel(name)) == []
