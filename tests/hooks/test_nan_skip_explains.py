"""The log names the cause, and a run that keeps failing stops."""

import json
import math
from pathlib import Path

import pytest
import torch
from mmengine.structures import PixelData

from mmoom import NaNSkipHook, TrainingStopped
from tests.support import faults
from tests.support.data import file_name
from tests.support.runs import Call, assert_same, build

HOOK = dict(type='NaNSkipHook')


def test_a_zero_size_box_is_named_with_its_file_loss_term_and_module(train):
    run = train('retinanet', [HOOK], iters=2, dataset=dict(faults={3: 'flat_box'}))
    (event,) = run.events('non_finite', 'skip')
    assert (event['terms'], event['module']) == (['loss_bbox'], 'bbox_head.loss_bbox')
    flawed, sound = event['samples']
    assert (flawed['file'], flawed['flaws']) == (f'data/{file_name(3)}', ['a zero-size box'])
    left, top, right, bottom = flawed['boxes'][flawed['bad_boxes'][0]]
    assert (left, top) == (right, bottom)
    assert not sound['flaws']
    assert event['message'] in run.log and file_name(2) in event['message']


def masks(*empty):
    def add_mask(packed):
        label = 255 if packed['data_samples'].img_id in empty else 1
        packed['data_samples'].gt_sem_seg = PixelData(data=torch.full((1, 16, 16), label))
        return packed

    return dict(transforms=[add_mask])


def test_a_mask_with_no_labelled_pixel_is_named(train):
    def divide_by_labelled_pixels(runner):
        forward = runner.model.forward

        def divided(inputs, data_samples, mode):
            counts = torch.stack([(one.gt_sem_seg.data != 255).sum() for one in data_samples])
            return dict(loss=(forward(inputs, data_samples, mode)['loss_cls'] / counts).mean())

        runner.model.forward = divided

    run = train('toy', [HOOK, Call(before_train=divide_by_labelled_pixels)], dataset=masks(3))
    assert f'{file_name(3)} has a mask with no labelled pixel.' in run.log


@pytest.mark.parametrize('empty', [(3,), range(8)], ids=['one', 'all'])
def test_a_flaw_that_is_not_the_cause_is_not_named(train, empty):
    hooks = [HOOK, faults.Inject('criterion', {1}, faults.to_nan)]
    run = train('toy', hooks, dataset=masks(*empty))
    assert 'was skipped' in run.log and 'labelled' not in run.log and 'Fix or' not in run.log


def test_the_first_non_finite_module_is_named_with_its_input_range_and_sample(train):
    seen = []

    def spoil_second_sample(output):
        return output * output.new_tensor([1, math.nan]).view(2, 1, 1, 1)

    hooks = [
        HOOK,
        faults.Inject('backbone.2.2', {1}, lambda output: seen.append(output.detach().clone())),
        faults.Inject('backbone.2.3', {1}, spoil_second_sample),
    ]
    log = train('toy', hooks).log
    assert (
        f'output came from backbone.2.3 (Conv2d), whose input spans 0 to {seen[0].max():.3g}.'
        in log
    )
    assert f'Only data/{file_name(3)} was affected there.' in log


def test_the_operator_behind_a_non_finite_gradient_is_named(train):
    run = train('toy', [HOOK, faults.Inject('backbone.1.3', {1}, lambda x: x + (x * 0).sqrt())])
    assert 'the loss was finite, but the gradients were not' in run.log
    assert 'gradient came from SqrtBackward0 in backbone.1.3 (Conv2d)' in run.log


@pytest.mark.parametrize('loop', [dict(epochs=1), dict(), dict(workers=1)])
def test_file_names_survive_yolov5_collate(train, loop):
    class Mosaic:
        def __call__(self, packed):
            return packed

    def add_mosaic(runner):
        runner.train_dataloader.dataset.pipeline = type('Compose', (), dict(transforms=[Mosaic()]))

    hooks = [HOOK, Call(before_run=add_mosaic)]
    run = train('yolov7', hooks, iters=3, size=64, dataset=dict(faults={3: 'nan'}), **loop)
    assert f'{file_name(3)} (mixed with other images) has 3 NaN pixel values' in run.log
    assert_same(run.weights, train('yolov7', [faults.Omit({1})], iters=3, size=64, **loop).weights)


def test_diagnosis_has_a_bounded_cost_where_faults_are_frequent(train):
    forwards = faults.Inject('head', range(120), lambda output: None)
    dataset = dict(faults=dict.fromkeys(range(0, 960, 24), 'nan'))
    run = train('toy', [HOOK, forwards], iters=120, batch=8, size=8, dataset=dataset)
    assert len(run.events('non_finite', 'skip')) + len(run.events('data', 'leave_out')) == 40
    # The rest, three of the rest, and those with the suspect. Six probes, and one short batch.
    assert forwards.fired == 120 + 40 * 3 + 37 + 6 + 1


def test_counters_survive_a_resume_reach_the_backends_and_name_recurring_samples(train, tmp_path):
    settings = dict(
        iters=3,
        dataset=dict(faults={3: 'nan'}),
        work_dir=tmp_path,
    )
    hooks = [HOOK, dict(type='CheckpointHook', interval=1)]
    train('toy', hooks, epochs=1, **settings)
    settings['work_dir'] = tmp_path / 'resumed'
    checkpoint = str(tmp_path / 'epoch_1.pth')
    visualizer = dict(type='Visualizer', name='skips', vis_backends=[dict(type='LocalVisBackend')])
    resumed = train(
        'toy', hooks, epochs=3, resume=True, load_from=checkpoint, visualizer=visualizer, **settings
    )
    (summary,) = resumed.events('non_finite', 'summary')
    assert (summary['skipped'], summary['recurring']) == (3, {f'data/{file_name(3)}': 3})
    scalars = Path(resumed.runner.log_dir, 'vis_data', 'scalars.json').read_text().splitlines()
    assert json.loads(scalars[-1])['skipped_batches'] == 3

    settings['work_dir'] = tmp_path / 'fine_tuned'
    fine_tuned = train('toy', hooks, epochs=1, load_from=checkpoint, **settings)
    assert fine_tuned.events('non_finite', 'summary')[0]['skipped'] == 1


def test_bad_data_stops_the_run_with_the_last_good_weights_saved(train, tmp_path):
    dataset = dict(faults=dict.fromkeys(range(6, 200), 'nan'))
    with pytest.raises(
        TrainingStopped, match=r'20 batches in a row.*looks like bad data'
    ) as raised:
        train('toy', [HOOK], iters=100, dataset=dataset, work_dir=tmp_path / 'stopped')
    saved = tmp_path / 'stopped' / 'mmoom_iter_22.pth'
    assert str(saved) in str(raised.value)
    assert_same(torch.load(saved, weights_only=False)['state_dict'], train('toy', iters=3).weights)


def test_sound_samples_make_it_look_like_divergence(train):
    hooks = [dict(HOOK, max_consecutive=4), faults.Inject('head', range(2, 99), faults.to_nan)]
    with pytest.raises(
        TrainingStopped, match=r'looks like divergence.*head \(Linear\).*learning rate'
    ):
        train('toy', hooks, iters=99)


def test_too_high_a_share_stops_the_run(train):
    dataset = dict(faults={index: 'nan' for index in range(200) if index // 2 % 3})
    with pytest.raises(TrainingStopped, match='51 of the last 77 batches'):
        train('toy', [HOOK], iters=100, size=8, dataset=dataset)


@pytest.mark.parametrize('name', ['head.weight', 'backbone.1.1.running_var'])
def test_a_spoiled_checkpoint_is_named_at_once(train, tmp_path, name):
    weights = train('toy', iters=1).weights
    weights[name].view(-1)[0] = math.nan
    torch.save(dict(state_dict=weights), tmp_path / 'spoiled.pth')
    run = build('toy', [HOOK], work_dir=tmp_path, load_from=str(tmp_path / 'spoiled.pth'))
    with pytest.raises(TrainingStopped, match=f'{name} are non-finite before training starts'):
        run.runner.train()
    assert run.runner.iter == 0


def test_weights_that_an_update_spoiled_are_not_saved_as_good(train, tmp_path):
    with pytest.raises(TrainingStopped, match='non-finite although the gradients'):
        train('toy', [HOOK], optim=dict(optimizer=dict(type='SGD', lr=math.inf)), work_dir=tmp_path)
    assert not list(tmp_path.glob('*.pth'))


@pytest.mark.parametrize(
    'arguments', [dict(max_consecutive=0), dict(max_consecutive='5'), dict(max_share=50)]
)
def test_a_wrong_argument_fails_when_the_hook_is_built(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        NaNSkipHook(**arguments)
