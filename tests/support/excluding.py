"""Runs on a set of files with an exclude list, and on one whose annotation file lacks them."""

import json

import pytest
import torch.distributed as dist

from mmoom import TrainingStopped
from tests.support import distributed
from tests.support.image_files import cut, write_set
from tests.support.runs import assert_same


def hook(*lists):
    return dict(type='mmoom.NaNSkipHook', exclude=[str(one) for one in lists])


def write_list(path, *lines):
    path.write_text(''.join(f'{line}\n' for line in lines))
    return path


def sets_without(folder, *numbers):
    """The whole set, in which those files are damaged, its list, and the set without them."""
    whole = write_set(folder, count=10, noise=True)
    listing = json.loads((folder / 'set.json').read_text())
    listing['data_list'] = [one for i, one in enumerate(listing['data_list']) if i not in numbers]
    (folder / 'rest.json').write_text(json.dumps(listing))
    for number in numbers:
        cut(folder / f'{number}.png')
    listed = write_list(folder / 'bad.txt', *(folder / f'{number}.png' for number in numbers))
    return whole, listed, dict(whole, ann_file='rest.json')


def loading(dataset, workers=0, sampler='DefaultSampler'):
    loader = dict(dataset=dataset, batch_size=2, num_workers=workers)
    return dict(train_dataloader=dict(loader, sampler=dict(type=sampler, shuffle=True)))


def on_each_rank(folder):
    whole, listed, rest = sets_without(folder / f'set{dist.get_rank()}', 1, 6)
    run = distributed.train(folder / 'a', {}, [hook(listed)], epochs=1, **loading(whole))
    reference = distributed.train(folder / 'b', {}, [], epochs=1, **loading(rest))
    assert run.runner.iter == 2
    assert_same(run.weights, reference.weights)

    write_list(listed, *['1.png', '6.png'][: 1 + dist.get_rank()])
    with pytest.raises(TrainingStopped, match=r'on each rank: \[1, 2\]'):
        distributed.train(folder / 'c', {}, [hook(listed)], epochs=1, **loading(whole))
