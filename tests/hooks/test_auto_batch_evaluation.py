import pytest
import torch
from mmengine.model import BaseTTAModel
from mmengine.structures import BaseDataElement

from mmoom import TrainingStopped
from tests.support import card, devices, faults
from tests.support.data import file_name
from tests.support.runs import Call, build

HOOK = dict(type='AutoBatchHook')


def evaluate(tmp_path, model, hooks, phase='val', **settings):
    work_dir = tmp_path / f'run{len(list(tmp_path.iterdir()))}'
    run = build(model, hooks, work_dir=work_dir, **settings)
    getattr(run.runner, phase)()
    return run, getattr(run.runner, f'{phase}_evaluator').metrics[0].seen


def scores(seen):
    return [sample['scores'] for sample in seen]


@pytest.mark.parametrize('phase', ['val', 'test'])
@pytest.mark.parametrize('model', [pytest.param('retinanet', marks=pytest.mark.quick), 'yolov7'])
def test_two_fifths_of_the_memory_give_the_same_predictions_in_order(tmp_path, model, phase):
    # Wide, so that the model and not the preprocessor sets the peak.
    wide = {'backbone.stem_channels': 64}
    if model == 'yolov7':
        wide = {
            f'{part}.widen_factor': 0.5 for part in ('backbone', 'neck', 'bbox_head.head_module')
        }
    changes = {
        **wide,
        'test_cfg.score_thr': 0.0,
        'test_cfg.max_per_img': 10,
        'test_cfg.nms_pre': 100,
    }
    settings = dict(changes=changes, val=dict(length=11, batch=8, size=128, sizes={3: 96}))
    free = faults.Cap(phase=phase)
    _, expected = evaluate(tmp_path, model, [free], phase, **settings)
    cap = faults.Cap(free.meter.peak * 0.4, phase)
    run, seen = evaluate(tmp_path, model, [HOOK, cap], phase, **settings)
    assert run.events('oom', 'split')[0]['phase'] == phase
    assert [sample['img_id'] for sample in seen] == list(range(11))
    assert all(len(sample['pred_instances']['scores']) for sample in expected)
    torch.testing.assert_close(
        [sample['pred_instances'] for sample in seen],
        [sample['pred_instances'] for sample in expected],
    )


@card.sized_for_the_cpu
def test_a_sample_too_large_for_the_limit_runs_outside_it_and_is_named(tmp_path):
    val = dict(length=4, batch=4, sizes={2: 256})
    run, seen = evaluate(tmp_path, 'toy', [dict(HOOK, memory_limit='1MiB')], val=val)
    _, alone = evaluate(tmp_path, 'toy', [], val=dict(val, batch=1))
    torch.testing.assert_close(scores(seen), scores(alone))
    (event,) = run.events('oom', 'cpu')
    assert file_name(2) in event['message']


@card.sized_for_the_cpu
def test_a_peak_that_does_not_depend_on_the_batch_is_survived(tmp_path):
    def encode_all_prompts(runner):
        runner.model.head.register_forward_hook(lambda *_: [torch.empty(2**20)].clear())

    hooks = [dict(HOOK, memory_limit='1MiB'), Call(before_run=encode_all_prompts)]
    run, seen = evaluate(tmp_path, 'toy', hooks, 'test', val=dict(length=5))
    torch.testing.assert_close(
        scores(seen), scores(evaluate(tmp_path, 'toy', [], val=dict(length=5))[1])
    )
    assert len(run.events('oom', 'cpu')) == 5
    assert run.log.count('runs on the CPU') == 1


def test_where_the_cpu_itself_is_full_the_sample_is_named_and_not_dropped(tmp_path):
    with pytest.raises(TrainingStopped, match=f"{file_name(1)}.*doesn't fit in memory even alone"):
        evaluate(tmp_path, 'toy', [HOOK, faults.Cap(2**20, 'val')], val=dict(sizes={1: 256}))


def test_validation_losses_after_the_predictions_are_merged(tmp_path):
    run = build('toy', [HOOK], work_dir=tmp_path, val=dict(batch=4))
    forward, hook = run.model.forward, run.runner.hooks[-1]
    run.model.forward = lambda inputs, **kwargs: [
        *forward(inputs, **kwargs),
        BaseDataElement(loss=dict(loss_mean=inputs.mean())),
    ]
    dataset = type(run.runner.val_dataloader.dataset)(length=4, size=64)
    batch = run.runner.val_dataloader.collate_fn([dataset[index] for index in range(4)])
    with torch.no_grad():
        whole = run.model.eval().val_step(batch)
        hook.before_val_iter(run.runner, 0)
        with faults.TensorMeter(2**20):
            joined = run.model.val_step(batch)
    assert run.events('oom', 'split') and len(joined) == 5
    torch.testing.assert_close(joined[-1].loss, whole[-1].loss)


def test_each_view_of_test_time_augmentation_is_split_by_sample(tmp_path):
    class Averaged(BaseTTAModel):
        def merge_preds(self, views_of_each):
            for views in views_of_each:
                views[0].scores = sum(view.scores for view in views)
            return [views[0] for views in views_of_each]

    def two_views(packed):
        image, sample = packed['inputs'], packed['data_samples']
        return dict(inputs=[image, image.flip(-1)], data_samples=[sample, sample.clone()])

    wrap = Call(before_run=lambda runner: setattr(runner, 'model', Averaged(runner.model)))
    val = dict(batch=4, size=64, transforms=[two_views])
    limited = [dict(HOOK, memory_limit='1MiB')]
    if devices.name() != 'cpu':
        limited = [HOOK, faults.Cap(2**20, 'test')]
    run, seen = evaluate(tmp_path, 'toy', [wrap, *limited], 'test', val=val)
    assert run.events('oom', 'split')
    torch.testing.assert_close(
        scores(seen), scores(evaluate(tmp_path, 'toy', [wrap], 'test', val=val)[1])
    )
