"""After a device-side assert the process can't use the GPU, so each test has one of its own."""

import pytest

from tests.support import card

pytestmark = card.needs_cuda

SCRIPT = """
import sys, torch
from tests.support import faults, runs

def check(scores):
    {}

hooks = [*runs.ALL_HOOKS, faults.Inject('head', {{1}}, check)]
runs.train('toy', hooks, work_dir=sys.argv[1], dataset=dict(faults={{2: 'nan'}}))
torch.cuda.synchronize()
"""


@pytest.mark.quick
def test_binary_cross_entropy_on_nan_does_not_ruin_the_device(in_own_process, tmp_path):
    check = 'torch.nn.functional.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores))'
    status, events = in_own_process(SCRIPT.format(check), tmp_path)
    assert (status, [event['iter'] for event in events if event['action'] == 'skip']) == (0, [2])


def test_another_assert_ends_the_run_with_its_own_error(in_own_process, tmp_path, capfd):
    check = 'scores[torch.full((1,), 99, device=scores.device)]'
    status, events = in_own_process(SCRIPT.format(check), tmp_path)
    assert status != 0 and not [event for event in events if event['kind'] in ('oom', 'non_finite')]
    output = capfd.readouterr().err
    assert 'device-side assert triggered' in output and 'TrainingStopped' not in output
