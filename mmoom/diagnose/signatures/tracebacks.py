"""Exceptions whose meaning depends on where they were raised, such as a KeyError in a metric."""

from __future__ import annotations

from typing import NamedTuple

from mmoom.diagnose.places import METRIC
from mmoom.diagnose.remedies import (
    CHECK_CLASS_NAMES,
    FIND_BAD_SAMPLES,
    LEAVE_IT_OUT,
    LOG_THE_HANG,
    SAVE_ON_A_SIGNAL,
    WITHOUT_WORKERS,
)
from mmoom.diagnose.text import Site, squeeze

_ERROR_CHARS = 300


class Rule(NamedTuple):
    """It fits if the traceback has one of `frames`, and the exception one of `errors`.

    An empty tuple fits anything. In `reason`, {line} stands for the exception.
    """

    frames: tuple[str, ...]
    errors: tuple[str, ...]
    reason: str
    advice: tuple[str, ...]


_CTRL_C = ('KeyboardInterrupt',)
_READING = ('torch.load(', 'serialization.py', 'in load_checkpoint')
_RESUMING = ('in load_or_resume', 'self.resume(')
_SCORING = (*METRIC.frames, 'evaluation/metrics/', 'in loadRes')
_LOADING = ('_utils/fetch.py', '_utils/worker.py', 'self.pipeline(', 'in prepare_data')
_ANNOTATIONS = ('in load_data_list', 'in load_annotations', 'in parse_data_info', 'in createIndex')

_ONLY_THE_WEIGHTS = (
    'To start a new run from its weights, give the file as load_from, without --resume.'
)
_COMPARE_THE_PARTS = (
    "`mmoom check CONFIG` compares train, val, test, the evaluator's file and the head."
)

_INTERRUPTS = (
    Rule(
        ('in _try_get_data', 'in _get_data', '_data_queue.get('),
        _CTRL_C,
        'Ctrl-C ended the run while it waited for a loader worker. If it had stood still, a worker '
        'was stuck or very slow.',
        (
            LOG_THE_HANG,
            'A forked worker can deadlock in OpenCV or OpenMP: call cv2.setNumThreads(0), or start '
            "workers with 'spawn'. Look for a slow disk too.",
            WITHOUT_WORKERS,
        ),
    ),
    Rule(
        ('distributed_c10d.py', 'mmengine/dist/'),
        _CTRL_C,
        'Ctrl-C ended the run while it waited for other ranks.',
        (LOG_THE_HANG, "If it had stood still, look at the other ranks' tracebacks."),
    ),
    Rule(
        (),
        _CTRL_C,
        'Ctrl-C ended the run.',
        ("If it had stood still, the traceback's last lines show where.", SAVE_ON_A_SIGNAL),
    ),
    Rule(
        (),
        ('Segmentation fault', 'SIGSEGV'),
        'Native code crashed the process with a segmentation fault.',
        (
            'Run it with `python -X faulthandler`, which prints the line.',
            'If it crashes at the start, rebuild mmcv and other extensions for this torch.',
            'Add ResumeHook: after a restart, it names and leaves out a batch that crashes twice.',
        ),
    ),
)
_CHECKPOINTS = (
    Rule(
        _READING,
        (
            *('EOFError', 'invalid load key', 'pickle data was truncated', 'unexpected EOF'),
            *('Invalid magic number', '[Errno 22] Invalid argument'),
        ),
        'The checkpoint is cut short, or is no checkpoint.',
        ('Resume from the checkpoint before it, or copy or download the file again.',),
    ),
    Rule(
        _READING,
        ('FileNotFoundError',),
        'The checkpoint is not there: "{line}".',
        (
            'Name an existing one with --resume FILE or load_from. A bare --resume takes the path '
            "in the work folder's file last_checkpoint, which is wrong once the folder has moved.",
        ),
    ),
    Rule(
        _RESUMING,
        ("KeyError: 'meta'", "KeyError: 'epoch'", "KeyError: 'iter'", "KeyError: 'message_hub'"),
        "The file has weights, but not the state of a run, so it can't be resumed.",
        (
            _ONLY_THE_WEIGHTS,
            "To go on, resume from one of the run's own epoch_N.pth or iter_N.pth.",
        ),
    ),
    Rule(
        (),
        ('in loading state_dict',),
        "The checkpoint's weights don't fit the model.",
        (
            'Build the model with the config that made the checkpoint, with the same num_classes.',
            'To fine-tune, load only the weights whose names and shapes match.',
        ),
    ),
    Rule(
        (*_RESUMING, *_READING),
        (),
        'Loading the checkpoint raised "{line}".',
        ('Use the config and the versions of the packages that wrote it.', _ONLY_THE_WEIGHTS),
    ),
)
_METRICS = (
    Rule(
        ('cat_ids[', 'len(self.cat_ids) =='),
        ('IndexError', 'AssertionError'),
        "A class of the model has no category in the evaluator's annotation file.",
        (
            "Set the head's num_classes to the number of classes, and list each as a category in "
            'that file.',
            CHECK_CLASS_NAMES,
            _COMPARE_THE_PARTS,
        ),
    ),
    Rule(
        ('oks_iou', 'computeOks', 'sigmas'),
        ('could not be broadcast', 'IndexError'),
        'The metric has sigmas for another number of keypoints than the data has.',
        (
            'Give each dataset a metainfo with one sigma for each of your keypoints, and set the '
            "head's out_channels to their number.",
            _COMPARE_THE_PARTS,
        ),
    ),
    Rule(
        ('in loadRes',),
        ("KeyError: 'info'",),
        'This pycocotools needs an `info` entry in the annotation file.',
        ('Add "info": {} to the top level of that file, or upgrade pycocotools.',),
    ),
    Rule(
        ('cocotools/',),
        ('KeyError',),
        "The evaluator's annotation file lacks a field, or an id that it uses: {line}.",
        (
            'COCO scoring needs id, image_id, category_id, area and iscrowd in each annotation, '
            "and segmentation for metric='segm'.",
            _COMPARE_THE_PARTS,
        ),
    ),
    Rule(
        ('intersect_and_union',),
        ('IndexError', 'must match the size'),
        "A validation mask doesn't have the shape of its prediction.",
        (
            "Masks need one channel and their image's size. In the test pipeline, LoadAnnotations "
            'comes after Resize.',
            FIND_BAD_SAMPLES,
        ),
    ),
    Rule(
        ('[key_indicator]',),
        ('KeyError',),
        "CheckpointHook's save_best names a score that the validation didn't give: {line}.",
        (
            "Set save_best to a name in the log's line of scores, with its prefix, or to 'auto'.",
            'A model that predicts no object gets no scores at all: then validate later.',
        ),
    ),
    Rule(
        _SCORING,
        (
            *("KeyError: 'gt_", "KeyError: 'ignored_instances'", "KeyError: 'instances'"),
            'ground truth is required',
        ),
        'The metric got no ground truth.',
        (
            'Load the annotations in the validation pipeline, or give the evaluator an ann_file. '
            'For a set without labels, give it format_only=True.',
            _COMPARE_THE_PARTS,
        ),
    ),
    Rule(
        _SCORING,
        ('is not in results',),
        "The evaluator scores something that the model doesn't predict: {line}.",
        ("For a model without masks, set the evaluator's metric='bbox'.",),
    ),
    Rule(
        _SCORING,
        (),
        'A metric raised "{line}". Most often the evaluator, its data and the head disagree.',
        (
            _COMPARE_THE_PARTS,
            'Try a fix by evaluating a checkpoint, without training again.',
            'Add ResumeHook: it saves before each validation, so --resume loses no training.',
        ),
    ),
)
_DATA = (
    Rule(
        ('_load_masks', '_process_masks'),
        ('KeyError',),
        'The pipeline loads instance masks, and an annotation has no segmentation.',
        (
            'For boxes only, use a model without a mask head, and with_mask=False in '
            'LoadAnnotations. Otherwise export the annotations with their segmentation.',
            FIND_BAD_SAMPLES,
        ),
    ),
    Rule(
        ('frPyObjects', '_poly2mask', 'in annToRLE', 'PolygonMasks('),
        (),
        'An annotation\'s segmentation is no valid polygon or RLE: "{line}".',
        (
            'Each is a list of polygons, and each polygon a flat list of 3 or more points.',
            FIND_BAD_SAMPLES,
        ),
    ),
    Rule(
        ('collate.py', 'in default_collate'),
        (),
        'The samples of a batch differ in size or type, so they can\'t be stacked: "{line}".',
        ('Resize or pad them to one size and number of channels, or give a collate_fn that does.',),
    ),
    Rule(
        ('decord/', 'av/container', 'av/codec', 'mmcv/video/', 'soundfile.py', 'torchaudio/'),
        (),
        'A video or sound file can\'t be decoded: "{line}".',
        ('Test the files with `ffmpeg -v error -i FILE -f null -`, and replace the bad ones.',),
    ),
    Rule(
        (
            'PIL/Image',
            'ImagePlugin.py',
            'in imfrombytes',
            'in imread',
            'tifffile.py',
            'turbojpeg.py',
            'torchvision/io/',
        ),
        (
            'OSError',
            'SyntaxError',
            'zlib.error',
            'struct.error',
            'cv2.error',
            'TiffFileError',
            'RuntimeError',
        ),
        'An image can\'t be decoded: "{line}".',
        (FIND_BAD_SAMPLES, 'Save that image again, or remove it.', LEAVE_IT_OUT),
    ),
    Rule(
        _ANNOTATIONS,
        (),
        'Reading the annotations raised "{line}".',
        (
            'Check ann_file, and that the file is whole and in the format of the dataset type.',
            CHECK_CLASS_NAMES,
            FIND_BAD_SAMPLES,
        ),
    ),
    Rule(
        ('_utils/fetch.py', 'self.pipeline('),
        ('EOFError',),
        'A file that a sample needs is empty or cut short: "{line}".',
        (FIND_BAD_SAMPLES, LEAVE_IT_OUT),
    ),
    Rule(
        _LOADING,
        (),
        'Loading a sample raised "{line}".',
        (
            FIND_BAD_SAMPLES,
            'If the first batch fails, check that each transform gets the keys that it needs. The '
            "traceback's last lines name it.",
        ),
    ),
)
# The first that fits is used, so each group ends with its most general rule.
_RULES = [
    (rule, list(map(squeeze, rule.frames)), list(map(squeeze, rule.errors)))
    for rule in (*_INTERRUPTS, *_CHECKPOINTS, *_METRICS, *_DATA)
]


def rule_for(site: Site) -> Rule | None:
    """`site` is the start of an exception's line."""
    traceback = squeeze(site.before).rpartition(b'mostrecentcalllast')[2].replace(b'\\', b'/')
    error = squeeze(site.after[:_ERROR_CHARS]).partition(b'traceback')[0]
    is_of_a_sample = _has_any(traceback, list(map(squeeze, _LOADING)))
    for rule, frames, errors in _RULES:
        if is_of_a_sample and rule in _CHECKPOINTS:  # a transform may call torch.load too
            continue
        if _has_any(traceback, frames) and _has_any(error, errors):
            return rule
    return None


def _has_any(text: bytes, parts: list[bytes]) -> bool:
    return not parts or any(part in text for part in parts)
