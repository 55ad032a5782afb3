import copy
import math
import re

import pytest
import torch

from mmoom import Guard, TrainingStopped
from tests.support.runs import assert_same
from tests.support.small import events_in, guard_for, network

pytestmark = pytest.mark.usefixtures('tensors_on_device')


def test_guard_skips_a_spike_and_rewinds_the_model_with_its_ema(tmp_path):
    model = network()
    ema, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = Guard(model, optimizer, divergence=True, ema=ema, log_dir=tmp_path)
    skipped = []
    for at, rows in enumerate(torch.randn(19, 8, 16)):
        optimizer.param_groups[0]['lr'] = 1e30 if at == 15 else 0.1
        factor = 1e6 if at == 12 else 1
        guard.step(lambda rows, factor: factor * (model(rows) - 1).square().mean(), rows, factor)
        skipped += [at] * guard.skipped
        if not guard.skipped:
            ema.load_state_dict(model.state_dict())
    assert skipped == [12, 16, 17, 18]
    assert [e['action'] for e in events_in(tmp_path, 'divergence')] == ['skip', 'rewind']
    assert_same(model.state_dict(), start)
    assert_same(ema.state_dict(), start)


@pytest.mark.parametrize('wrong', [dict(divergence='yes'), dict(ema={})])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f'{next(iter(wrong))} must be'):
        guard_for(network(), **wrong)


@pytest.mark.parametrize('divergence', [False, True])
@pytest.mark.parametrize('factor', [math.nan, 1e6])
def test_its_advice_names_no_hook_or_config(caplog, divergence, factor):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = Guard(model, optimizer, divergence=divergence, max_consecutive=3)
    with pytest.raises(TrainingStopped) as stop:
        for at, rows in enumerate(torch.randn(200, 8, 16)):
            scale = 1 if at < 12 else factor ** min(at - 11, 7)
            guard.step(lambda rows, scale: scale * (model(rows) - 1).square().mean(), rows, scale)
    guard.summarise()
    assert ('divergence=True' in str(stop.value)) != divergence
    assert not re.search('Hook|hooks|lr_scale|--resume|config\\b', caplog.text)
