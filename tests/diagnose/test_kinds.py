"""Resumes, signals, workers, decoders and metrics. The texts have the libraries' formats."""

import io
import traceback as tracebacks

import pytest
import torch
from PIL import Image

from mmoom import TrainingStopped
from tests.diagnose.cases import FULL, SIGKILL, log_of, modern, own, progress, traceback
from tests.diagnose.pastings import PASTINGS
from tests.support.explaining import explain
from tests.support.resumable import RESUME, Kill, Setup

ADVANCING = 'WARNING - Advance dataloader 900 steps to skip data that has already been trained\n'
RESUMING = traceback('mmengine/runner/runner.py', 'self.resume(resume_from)', 'load_or_resume')
SCORING = traceback('mmengine/evaluator/metric.py', '_metrics = self.compute_metrics(results)')
FETCHING = traceback('torch/utils/data/_utils/fetch.py', 'data = self.dataset[idx]')
SIGTERM = 'api.SignalException: Process 310 got signal: 15\n'
HANG = 'mmoom: no progress for 20 s. The run is waiting for the loader. [hang/report]\n'


def below(frames, file, function, source, error):
    return f'{frames}  File "{file}", line 9, in {function}\n    {source}\n{error}\n'


def worker(how):
    return f'RuntimeError: DataLoader worker (pid 77) is killed by signal: {how}.\n'


# name: (text, words of the answer)
NOT_MEMORY = {
    'slow-resume': (progress(50) + ADVANCING, 'Add ResumeHook: it skips'),
    'slow-resume-and-ctrl-c': (ADVANCING + FETCHING + 'KeyboardInterrupt', 'it is no hang'),
    'weights-only': ('UnpicklingError: Weights only load failed.', 'NO_WEIGHTS_ONLY_LOAD=1'),
    'no-run-state': (RESUMING + "KeyError: 'message_hub'", 'as load_from'),
    'moved': (
        below(RESUMING, 'checkpoint.py', 'load_checkpoint', 'raise', 'FileNotFoundError: a.pth'),
        'last_checkpoint',
    ),
    'features-not-there': (
        below(FETCHING, 'torch/serialization.py', 'load', 'open', 'FileNotFoundError: 3.pt'),
        'Loading a sample',
    ),
    'empty-array': (FETCHING + 'EOFError: No data left in file', 'a sample needs is empty'),
    'past-the-end': ('AssertionError: loss_factor should be larger than zero!', 'middle of an'),
    'full-disk': ('RuntimeError: PytorchStreamWriter failed writing file data/3', 'max_keep'),
    'time-limit': ('JOB 8 CANCELLED AT 09:00 DUE TO TIME LIMIT\n' + SIGTERM, 'Ask for more time'),
    'preempted': ('slurmstepd: JOB 8 CANCELLED AT 09:00 DUE TO PREEMPTION', 'took the job'),
    'hangup': ('Received Signals.SIGHUP death signal, shutting down workers', 'tmux'),
    'sigterm': (SIGTERM, 'Add ResumeHook: it saves on such a signal'),
    'sigterm-to-the-workers': (worker('Terminated'), 'got SIGTERM'),
    'sigkill-after-sigterm': (SIGTERM + SIGKILL, 'got SIGTERM'),
    'sigterm-after-a-crash': (
        "KeyError: 'size'\n" + traceback('api.py', 'run()') * 2 + SIGTERM,
        "KeyError: 'size'",
    ),
    'restart': (SIGKILL + 'RuntimeError: Gloo connectFullMesh failed with', 'RDZV_TCP_STORE=1'),
    'worker-crash': (worker('Segmentation fault'), 'Add ResumeHook: it replaces'),
    'worker-timeout': ('RuntimeError: DataLoader timed out after 30 seconds', 'logs a hang'),
    'worker-with-cuda': ('RuntimeError: Cannot re-initialize CUDA in forked subprocess.', 'spawn'),
    'waiting-for-a-worker': (
        traceback('dataloader.py', 'self._data_queue.get(timeout)') + 'KeyboardInterrupt',
        'a worker was stuck',
    ),
    'hang': (progress(50) + HANG + SIGTERM, 'waiting for the loader'),
    'no-masks': (
        below(FETCHING, 'a.py', '_load_masks', 'one[key]', "KeyError: 'mask'"),
        'with_mask',
    ),
    'transform': (FETCHING + "KeyError: 'gt_bboxes'", 'Loading a sample raised'),
    'video': (below(FETCHING, 'decord/reader.py', 'read', 'raise', 'DECORDError: EOF'), 'ffmpeg'),
    'opencv': (
        below(FETCHING, 'io.py', 'imfrombytes', 'cv2.imdecode(data)', 'cv2.error: (-2) header'),
        "can't be decoded",
    ),
    'classes': (
        below(SCORING, 'coco.py', 'results2json', 'self.cat_ids[label]', 'IndexError: list index'),
        'num_classes',
    ),
    'sigmas': (
        below(
            SCORING, 'a.py', 'computeOks', 'e / v', 'ValueError: operands could not be broadcast'
        ),
        'one sigma for each',
    ),
    'crowds': (
        below(SCORING, 'pycocotools/cocoeval.py', 'run', 'o[key]', "KeyError: 'iscrowd'"),
        'area and iscrowd',
    ),
    'other-split': ('AssertionError: Results do not correspond to current coco set', 'ann_file'),
    'mask-shape': (
        below(SCORING, 'iou.py', 'intersect_and_union', 'pred[mask]', 'IndexError: The shape of'),
        'after Resize',
    ),
    'save-best': (traceback('hook.py', 'metrics[key_indicator]') + "KeyError: 'mAP'", 'save_best'),
    'any-metric': (SCORING + 'ZeroDivisionError: division by zero', 'A metric raised'),
}


@pytest.mark.parametrize('name', NOT_MEMORY)
def test_each_kind_gets_its_advice_however_it_is_pasted(name):
    text, words = NOT_MEMORY[name]
    for pasting, paste in PASTINGS.items():
        answer = explain(paste(text))
        assert answer.causes == ['not-memory'] and words in answer.as_text(), pasting


def saved(cut):
    file = io.BytesIO()
    torch.save(torch.ones(999), file)
    return io.BytesIO(file.getvalue()[:cut])


def broken_png():
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, 'PNG')
    Image.open(io.BytesIO(file.getvalue()[:60] + bytes(5000))).load()


def other_optimizer():
    one, other = (torch.optim.SGD(torch.nn.Linear(1, 1, b).parameters(), 1) for b in (True, False))
    one.load_state_dict(other.state_dict())


RAISED = {
    'cut-checkpoint': (lambda: torch.load(saved(2000)), 'the checkpoint before it'),
    'empty-checkpoint': (lambda: torch.load(saved(0)), 'the checkpoint before it'),
    'other-optimizer': (other_optimizer, 'frozen layers'),
    'other-head': (
        lambda: torch.nn.Linear(1, 2).load_state_dict(torch.nn.Linear(1, 3).state_dict()),
        'same num_classes',
    ),
    'broken-png': (broken_png, 'mmoom check'),
    'sizes': (lambda: torch.utils.data.default_collate([torch.ones(1), torch.ones(2)]), 'pad'),
    'no-workers': (
        lambda: torch.utils.data.DataLoader([1], persistent_workers=True),
        'persistent_workers=False',
    ),
}


@pytest.mark.parametrize('name', RAISED)
def test_an_error_that_a_library_raises_here_gets_its_advice(name):
    fail, words = RAISED[name]
    with pytest.raises((RuntimeError, ValueError, EOFError, OSError, SyntaxError)) as error:
        fail()
    printed = tracebacks.format_exception(error.type, error.value, error.tb)
    (finding,) = explain(''.join(printed)).findings
    assert finding.cause == 'not-memory' and words in finding.advice[0]


@pytest.mark.parametrize('wait', [ADVANCING, HANG])
@pytest.mark.parametrize('later', [progress(50), 'Epoch(val) [1][5/9]', 'x\n' * 9000 + progress(1)])
def test_a_wait_that_ended_is_no_error(wait, later):
    assert explain(wait + later).status == 'no-error'


@pytest.mark.parametrize(
    'text, causes, words',
    [
        (SIGKILL + SIGTERM, ['host-memory'], 'saves by the clock'),
        (worker('Killed'), ['host-memory'], 'replaces a dead worker'),
        ('RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly', [], 'replaces a dead'),
        ('RuntimeError: Timed out waiting 900ms for recv operation to complete', [], 'logs a hang'),
    ],
)
def test_resume_hook_is_advised_once_for_a_death_or_a_hang(text, causes, words):
    assert explain(text).causes == causes and words in explain(text).as_text()
    for sign in ("dict(type='mmoom.GuardHook')", 'mmoom: the run goes on. [resume/exact]'):
        assert 'ResumeHook' not in explain(f'{sign}\n{text}').as_text()


def test_a_message_that_is_cut_after_the_processs_own_total_blames_no_other():
    text = modern('2.00 GiB', '16.00 GiB', '1.00 GiB', '', '', own('14.80 GiB')).split('Of the')[0]
    assert explain(text).causes == ['batch-too-large']


def test_memory_that_runs_out_in_a_resume_is_not_the_batchs():
    advice = ' '.join(explain(RESUMING + FULL).findings[0].advice)
    assert 'map_location' in advice and 'recomputes' not in advice


EVERY_HOOK = ['NaNSkipHook', 'DivergenceHook', 'AutoBatchHook', 'MemoryLeakHook', 'ResumeHook']


@pytest.mark.parametrize(
    'sign, allowed',
    [
        ("runner_type = 'FlexibleRunner'", EVERY_HOOK),
        ("strategy = dict(type='DeepSpeedStrategy')", []),
        ('File "C:\\env\\mmcv\\runner\\base_runner.py"', []),
        ("model_wrapper_cfg = dict(type='MMFullyShardedDataParallel')", ['MemoryLeakHook']),
        ("constructor='MultiOptimWrapperConstructor'", EVERY_HOOK),
    ],
)
def test_no_hook_is_advised_that_would_refuse_the_set_up(sign, allowed):
    texts = log_of('1.2', 'nan'), log_of('1.2', '0.9', '57.3', '9021.4'), FULL, 'Killed'
    answers = [explain(f'{sign}\n{text}') for text in texts]
    said = ' '.join(answer.as_text() for answer in answers)
    assert [hook for hook in EVERY_HOOK if hook in said] == allowed and 'mmoom fit' not in said
    assert all(finding.advice for answer in answers for finding in answer.findings)


def test_the_logs_of_resume_hook_are_understood(tmp_path):
    def last_answer():
        return explain(max(tmp_path.glob('*/*.log')).read_text()).as_text()

    setup = Setup(epochs=1)
    with pytest.raises(SystemExit):
        setup.train(tmp_path, [RESUME], {('step', 3): Kill()})
    assert 'got SIGTERM' in last_answer() and '1. Start the same command again' in last_answer()
    (tmp_path / 'mmoom_resume.pth').write_bytes(b'PK')
    with pytest.raises(TrainingStopped):
        setup.train(tmp_path, [RESUME], resume=True)
    assert 'mmoom_resume.pth, is cut short' in last_answer()


@pytest.mark.parametrize(
    'error',
    [
        'CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`',
        'cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`',
        'CUDA error: initialization error when calling `cusparseCreate(handle)`',
        'cuFFT error: CUFFT_INTERNAL_ERROR',
        'Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 10485760 bytes',
    ],
)
def test_a_library_that_cannot_start_gets_both_of_its_causes(error):
    [finding] = explain(f'RuntimeError: {error}').findings
    assert 'no room' in finding.reason and 'mismatched installation' in finding.reason
    assert any('AutoBatchHook' in step for step in finding.advice)
