"""Event files, written by the hooks' own writer, with one of everything in them."""

import math

from PIL import Image

from mmoom.events.file import EventFile

MIB = 2**20


def events_of(work_dir, run='20250301_090000', rank=0):
    return EventFile(work_dir / run / 'mmoom', rank)


def sample(file, **fields):
    usual = dict(flaws=[], size=[120, 160], instances=2, mixed=False, rank=0)
    return {**usual, 'file': str(file), **fields}


def write_eventful_run(work_dir):
    """Two ranks and 60 iterations. Both ranks record each fault, as ranks that agree do."""
    (work_dir / 'data').mkdir(parents=True)
    Image.new('RGB', (160, 120), '#405060').save(work_dir / 'data' / 'flat.png')
    flawed = sample(
        'data/flat.png',
        flaws=['Box 1 has no area.'],
        boxes=[[20, 20, 80, 60], [120, 90, 120, 90]],
        bad_boxes=[1],
    )
    for rank in (0, 1):
        events = events_of(work_dir, rank=rank)
        for i in range(1, 61):
            loss = math.nan if i in (10, 40) else 1 + 3 / i + rank / 10
            events.write('loss', 'train', i, 'sample', loss=loss)
            events.write('memory', 'train', i, 'sample', host=(900 + 4 * i * rank) * MIB)
            if i in (10, 40):
                batch = [sample('data/bystander.png'), flawed]
                events.write('non_finite', 'train', i, 'skip', message='NaN loss', samples=batch)
            if i == 20:
                plan = dict(recompute={'backbone.stage1': 1, 'neck': 2}, parts=1)
                events.write('oom', 'train', i, 'recompute', message='OOM', plan=plan, exact=True)
            if i == 30:
                plan = dict(recompute={}, parts=2)
                events.write('oom', 'val', 3, 'split', message='OOM', plan=plan, exact=False)
    leak = dict(gauge='host', holder='model.history', rate=4 * MIB, runs_out_at=2000, ranks=[1])
    events.write('leak', 'train', 60, 'report', message='Leak', **leak)
    for events in (events_of(work_dir, rank=rank) for rank in (0, 1)):
        events.write('leak', 'train', 60, 'stop', message='Memory is about to run out.', **leak)
