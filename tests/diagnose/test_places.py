import pytest

from tests.diagnose.cases import CASES, FULL, MIG, SIGKILL, progress, traceback
from tests.support.explaining import explain

HOST = 'MemoryError\n'
VALIDATING = '05/02 11:52:07 - mmengine - INFO - Epoch(val) [3][4150/5000]  eta: 0:01:02\n'
SCORED = '05/02 11:53:30 - mmengine - INFO - Epoch(val) [3][5000/5000]  coco/bbox_mAP: 0.3110\n'
METRIC = traceback('runner/loops.py', 'self.evaluator.process(data_samples=outputs)')
VAL_STEP = traceback('base_model.py', 'self._run_forward(data)', 'val_step')


def advice_for(text):
    return ' '.join(explain(text).findings[0].advice)


@pytest.mark.parametrize(
    'frames, advice',
    [
        (traceback('adamw.py', "state['exp_avg'] = zeros_like(p)"), 'foreach=False'),
        (traceback('serialization.py', 'return obj.cuda(device)'), 'map_location'),
        (traceback('serialization.py', 'data.cpu()', 'save_checkpoint'), 'before it is saved'),
        (traceback('max_iou_assigner.py', 'overlaps = iou(gt, priors)'), 'gpu_assign_thr'),
        (traceback('main.py', 'model(images)', 'validate'), 'no_grad'),
        (VAL_STEP, 'evaluation batch'),
        (VAL_STEP + '  File "fcn_mask_head.py", line 3, in _do_paste_mask\n', 'original image'),
        (METRIC + '  File "bbox_overlaps.py", line 3, in bbox_overlaps\n', 'the metric'),
        (traceback('dist.py', 'gather(parts)', 'collect_results'), 'collect_device'),
        (traceback('my/metrics.py', 'masks.float()'), 'the metric'),
        (traceback('utils/tal.py', 'iou(a, b)') + '  File "utils/metrics.py"\n', 'cap the boxes'),
        (traceback('optim/adam.py', 'loss = closure()', 'step'), 'recomputes'),
        (progress(50) + VALIDATING, 'evaluation batch'),
        (VALIDATING + traceback('train.py', 'loss.backward()'), 'recomputes'),
    ],
)
def test_the_best_advice_depends_on_where_memory_ran_out(frames, advice):
    assert advice in explain(frames + FULL).findings[0].advice[0]


@pytest.mark.parametrize('frames', [METRIC, VAL_STEP])
@pytest.mark.parametrize(
    'error',
    [FULL, MIG, CASES['cap'][0], CASES['most-of-the-card'][0], 'RuntimeError: CUDA out of memory.'],
)
def test_an_evaluation_gets_no_advice_about_gradients(frames, error):
    advice = advice_for(frames + error)
    assert 'Add AutoBatchHook' in advice
    assert not any(word in advice for word in ('recompute', 'accumulation', 'with_cp', 'no_grad'))


def test_a_neighbour_is_the_cause_wherever_it_is_met():
    crowded = CASES['listed-neighbour'][0]
    assert explain(METRIC + crowded) == explain(crowded)


@pytest.mark.parametrize(
    'log, advice',
    [
        (progress(700) + VALIDATING + 'Killed', 'predictions'),
        (progress(700) + VALIDATING + SIGKILL, 'predictions'),
        ('[>>>>] 900/900, 6.2 task/s, elapsed: 145s, ETA: 0s\nKilled', 'predictions'),
        ('Evaluating segm...\nslurmstepd: error: Detected 1 oom-kill event(s)', 'predictions'),
        (VALIDATING + progress(50) + 'Killed', 'num_workers'),
        (VALIDATING + SCORED + 'Killed', 'num_workers'),
        ('loading annotations into memory...\nKilled', 'annotation file'),
        ('loading annotations into memory...\nDone (t=9.1s)\nKilled', 'num_workers'),
        (METRIC + HOST, 'predictions'),
        (traceback('checkpoint.py', 'torch.save(checkpoint, f)') + HOST, 'save_optimizer'),
        (traceback('base_dataset.py', 'self.pipeline(info)', 'prepare_data') + HOST, 'mmoom check'),
    ],
)
def test_advice_on_the_hosts_memory_follows_what_the_run_was_doing(log, advice):
    assert explain(log).causes == ['host-memory']
    assert advice in advice_for(log)
    assert ('predictions' in advice_for(log)) == (advice == 'predictions')
