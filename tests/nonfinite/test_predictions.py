import pytest
import torch

from tests.support import faults
from tests.support.data import file_name
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call, build


def evaluate(folder, model, hooks, phase='val', **val):
    run = build(model, hooks, work_dir=folder, val=val or dict(length=4))
    getattr(run.runner, phase)()
    return run, getattr(run.runner, f'{phase}_evaluator').metrics[0].seen


def overflow_in(name):
    def spoil(runner):
        runner.model.get_submodule(name).register_forward_hook(lambda *io: faults.to_nan(io[2]))

    return Call(before_run=spoil)


@pytest.mark.parametrize('phase', ['val', 'test'])
def test_a_nan_image_is_named_and_the_predictions_are_unchanged(tmp_path, phase):
    val = dict(length=6, faults={3: 'nan'})
    run, seen = evaluate(tmp_path / 'guarded', 'toy', [*ALL_HOOKS, DIVERGENCE], phase, **val)
    (event,) = run.events('non_finite')
    assert (event['phase'], event['action']) == (phase, 'predictions')
    assert [sample['file'] for sample in event['samples']] == [f'data/{file_name(3)}']
    assert f'{file_name(3)} has 3 NaN pixel values' in event['message']
    expected = evaluate(tmp_path / 'stock', 'toy', [], phase, **val)[1]
    scores = ([sample['scores'] for sample in one] for one in (seen, expected))
    torch.testing.assert_close(*scores, rtol=0, atol=0, equal_nan=True)


def test_the_layer_is_named_where_a_detector_drops_its_nan_boxes(tmp_path):
    hooks = [*ALL_HOOKS, overflow_in('bbox_head.retina_cls')]
    run, seen = evaluate(tmp_path, 'retinanet', hooks, length=10, size=64)
    assert not any(len(sample['pred_instances']['scores']) for sample in seen)
    explained = run.events('non_finite', 'predictions')
    assert len(explained) == 3 and 'bbox_head.retina_cls (Conv2d)' in explained[0]['message']
    assert run.events('non_finite', 'summary')[0]['batches'] == 5


def test_non_finite_weights_are_named_as_the_cause(tmp_path):
    spoil = Call(before_run=lambda runner: runner.model.head.bias.data.fill_(torch.nan))
    run, _ = evaluate(tmp_path, 'toy', [*ALL_HOOKS, spoil])
    assert 'head.bias are non-finite: use an earlier checkpoint' in run.log


def test_nan_targets_and_masked_scores_raise_no_alarm(tmp_path):
    def mask(runner):
        hidden = torch.tensor([0, 0, -torch.inf], device=runner.model.head.bias.device)
        runner.model.head.register_forward_hook(lambda *io: io[2] + hidden)

    hooks = [*ALL_HOOKS, Call(before_run=mask)]
    run, seen = evaluate(tmp_path, 'toy', hooks, length=4, faults={1: 'nan_box'})
    assert seen[0]['scores'].isinf().any() and not run.events('non_finite')


def test_the_first_fault_names_a_part_and_the_next_its_layer(tmp_path):
    run, _ = evaluate(tmp_path, 'toy', [*ALL_HOOKS, overflow_in('backbone.2.3')])
    assert [event['module'] for event in run.events('non_finite')] == ['backbone.2', 'backbone.2.3']
