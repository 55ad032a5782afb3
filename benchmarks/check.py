"""Time `mmoom check` beside the toolbox's own loading and a bare decode, and measure its memory.

python3 -m benchmarks check [annotations] [decoding] [memory] [step]
"""

from __future__ import annotations

import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, Callable, NamedTuple

import cv2
import mmdet.datasets  # noqa: F401 (imported before any clock starts)
import numpy as np
import torch
from mmengine.registry import DATASETS, init_default_scope
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from mmoom.commands.check.command import check
from mmoom.data.screen import Screen
from mmoom.integrations.mmengine.targets import host_targets

COCO_IMAGES, COCO_BOXES = 118_287, 860_001
DECODED, DISTINCT, ROUNDS = 5000, 50, 9
CLASSES = [f'class {number}' for number in range(80)]
TARGETS = [dict(type='LoadAnnotations'), dict(type='PackDetInputs', meta_keys=('img_path',))]
FORK = multiprocessing.get_context('fork')


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    largest_process_mib: float


@DATASETS.register_module()
class OnDemand:
    """It holds no records, so any growth is the check's own. One sample in 80 has a fault."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def get_data_info(self, index: int) -> dict[str, Any]:
        instances = [dict(bbox=[0, 0, 9, 9], bbox_label=1 + index % len(CLASSES))]
        return dict(img_path=f'{index}.jpg', height=480, width=640, instances=instances)

    __getitem__ = get_data_info


def cost_of(function: Callable[..., Any], *args: Any) -> Cost:
    """In a process of its own, so that the peak of memory is this call's."""
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(_measured, function, *args).result()


def _measured(function: Callable[..., Any], *args: Any) -> Cost:
    start = time.perf_counter()
    with open(os.devnull, 'w') as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        function(*args)
    seconds = time.perf_counter() - start
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(one.ru_utime + one.ru_stime for one in usages)
    return Cost(seconds, cpu_seconds, max(one.ru_maxrss for one in usages) / 1024)


def run_check(folder: Path, dataset: dict[str, Any], samples: int, status: str = 'sound') -> None:
    config = folder / 'config.py'
    config.write_text(
        f"default_scope = 'mmdet'\nmodel = dict(head=dict(num_classes={len(CLASSES)}))\n"
        f'train_dataloader = dict(dataset={dataset!r})\n'
    )
    answer = json.loads(check(str(config), [], True, folder)[0])
    assert (answer['status'], answer['splits'][0]['samples']) == (status, samples), answer


def build(dataset: dict[str, Any]) -> None:
    init_default_scope('mmdet')
    DATASETS.build(dataset)


def write_coco(folder: Path, count: int) -> None:
    """With as many boxes an image as COCO has."""
    rng = np.random.default_rng(0)
    boxes = rng.uniform(10, 200, (count * COCO_BOXES // COCO_IMAGES, 4)).round(2).tolist()
    content = dict(
        categories=[dict(id=number, name=name) for number, name in enumerate(CLASSES)],
        images=[
            dict(id=number, file_name=f'{number % DISTINCT}.jpg', height=480, width=640)
            for number in range(count)
        ],
        annotations=[
            dict(id=number, image_id=number % count, category_id=number % 80, bbox=box, area=99)
            for number, box in enumerate(boxes)
        ],
    )
    (folder / 'coco.json').write_text(json.dumps(content))


def coco_in(folder: Path, pipeline: list[dict[str, Any]]) -> dict[str, Any]:
    paths = dict(data_root=str(folder), ann_file='coco.json', data_prefix=dict(img=''))
    return dict(type='CocoDataset', metainfo=dict(classes=CLASSES), pipeline=pipeline, **paths)


def annotations(folder: Path) -> None:
    cost_of(write_coco, folder, COCO_IMAGES)
    dataset = coco_in(folder, TARGETS)
    own, ours = cost_of(build, dataset), cost_of(run_check, folder, dataset, COCO_IMAGES)
    print(
        f'{COCO_IMAGES:,} images and {COCO_BOXES:,} boxes: mmdet loads them in {own.seconds:.0f} s '
        f'and {own.largest_process_mib:.0f} MiB. The check takes {ours.seconds - own.seconds:.0f} '
        f's more, and {ours.largest_process_mib / own.largest_process_mib:.2f} times the memory.'
    )


def decode(path: Path) -> None:
    assert cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR) is not None


def decode_all(folder: Path, dataset: dict[str, Any]) -> None:
    """The annotations are loaded on both sides."""
    build(dataset)
    paths = [folder / f'{number % DISTINCT}.jpg' for number in range(DECODED)]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), FORK, cv2.setNumThreads, (0,)) as pool:
        list(pool.map(decode, paths, chunksize=64))


def decoding(folder: Path) -> None:
    write_coco(folder, DECODED)
    dataset = coco_in(folder, [dict(type='LoadImageFromFile'), *TARGETS])
    rng = np.random.default_rng(0)
    # COCO's files average about 160 kB. Small ones decode faster, so the checks weigh more.
    for grain, quality in ((8, 95), (0, 75)):
        for number in range(DISTINCT):
            image = cv2.resize(rng.uniform(0, 255, (30, 40, 3)), (640, 480))
            image = (image + rng.normal(0, grain, (480, 640, 1))).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(folder / f'{number}.jpg'), image, [cv2.IMWRITE_JPEG_QUALITY, quality])
        rounds = [
            (cost_of(decode_all, folder, dataset), cost_of(run_check, folder, dataset, DECODED))
            for _ in range(ROUNDS)
        ]
        wall = sorted(ours.seconds / bare.seconds for bare, ours in rounds)
        cpu = statistics.median(ours.cpu_seconds / bare.cpu_seconds for bare, ours in rounds)
        print(
            f'{DECODED:,} JPEG files of {(folder / "0.jpg").stat().st_size // 1000} kB: a bare '
            f'decode takes {statistics.median(bare.seconds for bare, _ in rounds):.1f} s, and the '
            f'check {statistics.median(wall):.2f} times that ({wall[0]:.2f} to {wall[-1]:.2f}), '
            f'or {cpu:.2f} times in CPU time.'
        )


def memory(folder: Path) -> None:
    for length in (COCO_IMAGES, 10 * COCO_IMAGES):
        dataset = dict(type='mmengine.OnDemand', length=length)
        cost = cost_of(run_check, folder, dataset, length, 'faults')
        print(f'{length:,} samples: {cost.largest_process_mib:.0f} MiB, {cost.seconds:.0f} s.')


def step(_: Path) -> None:
    mask = torch.randint(19, (1, 512, 1024))
    mask[:, :32] = 255
    boxes = InstanceData(bboxes=torch.tensor([[1.0, 2, 30, 40]] * 7), labels=torch.arange(7))
    for name, count, fields in (
        ('7 boxes', 8, dict(gt_instances=boxes)),
        ('a class', 256, dict(gt_label=torch.tensor([1]))),
        ('a mask of 512x1024', 4, dict(gt_sem_seg=PixelData(data=mask))),
    ):
        samples = [BaseDataElement(**fields).clone() for _ in range(count)]
        batch = dict(inputs=[torch.empty(3, 512, 1024)] * count, data_samples=samples)
        seconds = _seconds_to_screen(batch)
        print(f'Looking at {count} samples with {name} each: {1000 * seconds:.2f} ms a step.')


def _seconds_to_screen(batch: dict[str, Any]) -> float:
    screen = Screen(torch.nn.Identity(), CLASSES)
    assert not screen.doubts(host_targets(batch))
    times = timeit.repeat(lambda: screen.doubts(host_targets(batch)), number=1, repeat=200)
    return statistics.median(times)


if __name__ == '__main__':
    parts = {part.__name__: part for part in (annotations, decoding, memory, step)}
    for chosen in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[chosen](Path(scratch))
