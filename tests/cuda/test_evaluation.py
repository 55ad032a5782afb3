"""Evaluation, `split_on_oom` and `mmoom fit` under CUDA's caching allocator."""

import pytest
import torch
from torch import nn

from mmoom import split_on_oom
from mmoom.cli import main
from tests.commands.fit.configs import choices_in, largest_in, train_with, write_config
from tests.support import card, devices
from tests.support.card import mib, side
from tests.support.data import file_name
from tests.support.runs import build

pytestmark = card.needs_cuda


def validate(folder, model, limit, **settings):
    card.clear()
    hooks = [dict(type='AutoBatchHook', memory_limit=limit)] if limit else []
    run = build(model, hooks, work_dir=folder / f'limit_{limit}', **settings)
    run.runner.val()
    return run, run.runner.val_evaluator.metrics[0].seen


@pytest.mark.parametrize('fp16', [False, True])
def test_a_sample_too_large_for_the_gpu_is_evaluated_on_the_cpu(tmp_path, fp16):
    settings = dict(val=dict(length=3, batch=1, sizes={1: side(2048)}), val_cfg=dict(fp16=fp16))
    limit = torch.cuda.memory_reserved() + mib(160)
    run, seen = validate(tmp_path, 'toy', limit, **settings)
    assert file_name(1) in run.events('oom', 'cpu')[0]['message']
    assert all(weight.is_cuda for weight in run.weights.values())
    expected = validate(tmp_path, 'toy', None, **settings)[1]
    scores = ([sample['scores'].float().cpu() for sample in one] for one in (seen, expected))
    torch.testing.assert_close(*scores, rtol=1e-3, atol=1e-3 if fp16 else 1e-4)


def test_a_detector_predicts_on_the_cpu_and_then_on_the_gpu_again(tmp_path):
    changes = {'test_cfg.score_thr': 0.0, 'test_cfg.max_per_img': 5, 'test_cfg.nms_pre': 50}
    settings = dict(changes=changes, val=dict(length=3, batch=1, size=64, sizes={1: side(3072)}))
    run, seen = validate(tmp_path, 'retinanet', torch.cuda.memory_reserved() + mib(200), **settings)
    assert len(run.events('oom', 'cpu')) == 1
    expected = validate(tmp_path, 'retinanet', None, **settings)[1]
    scores = ([s['pred_instances']['scores'].cpu() for s in one] for one in (seen, expected))
    torch.testing.assert_close(*scores, rtol=1e-3, atol=1e-5)


@torch.no_grad()
def test_split_on_oom_fits_a_batch_into_a_third_of_its_peak():
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.SiLU(), nn.Conv2d(32, 1, 1)).cuda()
    images = torch.randn(16, 3, side(512), side(512), device='cuda')
    expected, peak = card.with_peak(lambda: dict(masks=model(images)))
    failures = card.failed_allocations()
    with card.of_size(peak / 3):
        masks = split_on_oom(model)(images)
    assert masks.is_cuda and card.failed_allocations() > failures
    torch.testing.assert_close(masks.cpu(), expected['masks'])


@pytest.mark.only_on('simulated', reason='it tells the simulated driver when to allocate')
def test_split_on_oom_gives_the_cache_back_to_a_library_that_needs_it():
    from tests.support.simulated_cuda import memory

    def predict(rows):
        memory.driver_allocate(mib(20))
        return rows + 1

    rows = torch.zeros(1, 1, device=devices.device())
    with card.of_size(torch.cuda.memory_reserved() + mib(50)):
        torch.empty(mib(40), dtype=torch.uint8, device='cuda')
        assert split_on_oom(predict)(rows).item() == 1


@pytest.mark.parametrize(
    'wrapper', ['OptimWrapper', pytest.param('AmpOptimWrapper', marks=pytest.mark.slow)]
)
def test_the_batch_that_fit_gives_trains_and_a_larger_one_does_not(tmp_path, capsys, wrapper):
    optim = dict(type=wrapper, optimizer=dict(type='AdamW', lr=1e-4))
    path = write_config(tmp_path, batch=64, dataset=dict(size=side(256)), optim_wrapper=optim)
    limit = torch.cuda.memory_reserved() + mib(600)
    assert main(['fit', str(path), '--memory-limit', f'{limit // 1024}KiB']) == 0
    answer = capsys.readouterr().out
    options = choices_in(answer)[-1]
    for batch, fits in ((largest_in(answer), True), (int(largest_in(answer) * 1.25) + 1, False)):
        card.clear()
        run = train_with(path, {**options, 'train_dataloader.batch_size': batch}, limit)
        assert fits != bool(run.events('oom'))
