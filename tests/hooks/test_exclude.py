"""Training without the files of a list, and the list that a run writes."""

import re
from pathlib import Path

import pytest
from mmengine.registry import DATASETS
from torch.utils.data import DataLoader

from mmoom import NaNSkipHook, TrainingStopped
from tests.support import zoo
from tests.support.excluding import hook, loading, sets_without, write_list
from tests.support.image_files import write_set
from tests.support.runs import Call, assert_same, build

GUARD = dict(type='mmoom.GuardHook')
WRAPPERS = dict(
    plain=lambda one: one,
    unserialized=lambda one: dict(one, serialize_data=False, lazy_init=True),
    built=lambda one: DATASETS.build(one),
    nested=lambda one: dict(
        type='ConcatDataset', datasets=[dict(type='RepeatDataset', times=2, dataset=one), one]
    ),
)


@pytest.fixture
def sets(tmp_path):
    return sets_without(tmp_path / 'set', 1, 6)


@pytest.mark.parametrize('wrap', WRAPPERS.values(), ids=WRAPPERS)
def test_epochs_and_schedules_are_those_of_a_set_without_the_files(train, sets, wrap):
    whole, listed, rest = sets
    cosine = dict(type='CosineAnnealingLR', T_max=2, by_epoch=True, convert_to_iter_based=True)
    run = train('toy', [hook(listed)], epochs=2, param_scheduler=cosine, **loading(wrap(whole)))
    reference = train('toy', epochs=2, param_scheduler=cosine, **loading(wrap(rest)))
    assert run.runner.max_iters == reference.runner.max_iters and not run.events('data')
    assert_same(run.weights, reference.weights)


@pytest.mark.parametrize('kind', ['mmoom.NaNSkipHook', 'mmoom.GuardHook'])
def test_a_list_that_is_added_on_resuming_shortens_the_later_epochs(train, sets, tmp_path, kind):
    whole, listed, _ = sets
    settings = dict(epochs=4, optim=dict(accumulative_counts=2), work_dir=tmp_path / 'run')
    settings['default_hooks'] = dict(checkpoint=dict(type='CheckpointHook', interval=1))
    first = train('toy', [dict(type=kind)], **settings, **loading(whole))
    settings.update(resume=True, load_from=str(tmp_path / 'run' / 'epoch_3.pth'))
    run = train('toy', [dict(type=kind, exclude=str(listed))], **settings, **loading(whole))
    assert run.runner.iter == run.runner.max_iters == first.runner.max_iters - 1
    # Both runs may have one log folder, since that is named by the second.
    assert [event for event in run.events('exclude', 'write') if event['iter'] > 15] == []


@pytest.mark.slow
def test_an_iteration_based_run_with_workers_resumes_exactly(train, sets, tmp_path):
    def fail(runner):
        if runner.iter == 4:
            raise KeyError

    whole, listed, rest = sets
    hooks = [dict(GUARD, exclude=str(listed))]
    saving = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3))
    settings = dict(iters=6, default_hooks=saving, work_dir=tmp_path / 'run')
    settings.update(loading(whole, 1, 'InfiniteSampler'))
    with pytest.raises(KeyError):
        train('toy', [*hooks, Call(before_train_iter=fail)], **settings)
    run = train('toy', hooks, resume=True, **settings)
    reference = train('toy', [GUARD], iters=6, **loading(rest, 1, 'InfiniteSampler'))
    assert run.events('resume', 'exact') and not run.events('data')
    assert_same(run.weights, reference.weights)


@pytest.mark.toolbox
def test_no_mosaic_or_mix_up_gets_a_listed_file(sets, tmp_path):
    zoo.shipped_config('mmdet', '')
    whole, listed, _ = sets
    pipeline = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
    mixing = [dict(type=name, img_scale=(32, 32)) for name in ('Mosaic', 'MixUp')]
    source = dict(whole, type='BaseDetDataset', pipeline=pipeline)
    mixed = dict(type='MultiImageMixDataset', dataset=source, pipeline=mixing, _scope_='mmdet')
    for path in (tmp_path / 'set').glob('*.json'):
        path.write_text(path.read_text().replace('"bbox_label"', '"ignore_flag": 0, "bbox_label"'))
    run = build('toy', [hook(listed)], work_dir=tmp_path, epochs=1, **loading(mixed))
    dataset = run.runner.train_dataloader.dataset
    assert len(dataset) == 8
    assert all(dataset[index]['img'].any() for index in range(8))  # a listed file can't be loaded


def test_indices_keep_their_meaning(sets, tmp_path):
    whole, listed, _ = sets
    run = build('toy', [hook(listed)], work_dir=tmp_path, **loading(dict(whole, indices=[0, 1, 9])))
    dataset = run.runner.train_dataloader.dataset
    names = [Path(dataset.get_data_info(index)['img_path']).name for index in range(len(dataset))]
    assert names == ['0.png', '9.png']


def test_validation_stays_whole_and_unmatched_lines_are_named(train, sets, tmp_path):
    whole, listed, _ = sets
    val = loading(write_set(tmp_path / 'val', count=4))['train_dataloader']
    more = write_list(tmp_path / 'more.txt', tmp_path / 'val/2.png', '3.PNG', 'absent.png')
    settings = dict(val_dataloader=val, val_cfg={}, val_evaluator=dict(type='Predictions'))
    run = train('toy', [hook(listed), hook(more)], epochs=1, **settings, **loading(whole))
    assert [(one['dropped'], one['kept']) for one in run.events('exclude', 'apply')] == [(2, 8)]
    assert len(run.runner.val_evaluator.metrics[0].seen) == 4
    (event,) = run.events('exclude', 'unmatched')
    assert len(event['lines']) == 3 and f"'absent.png' ({more}, line 3)" in run.log
    assert 'line 1) is of the validation set' in run.log and 'line 2) (a similar file' in run.log


def test_the_line_that_a_run_ends_with_cures_the_next_run(train, sets, tmp_path):
    whole, _, rest = sets
    hooks = [dict(GUARD, exclude=str(write_list(tmp_path / 'known.txt', '1.png')))]
    first = train('toy', hooks, epochs=2, **loading(whole))
    (line,) = re.findall(r'dict\(.*\)', first.log.partition('what to do next')[2])
    reference = train('toy', epochs=1, **loading(rest))
    for pasted in ([*hooks, eval(line)], [eval(line)]):
        run = train('toy', pasted, epochs=1, **loading(whole))
        assert not run.events('data') and not run.events('exclude', 'write')
        assert_same(run.weights, reference.weights)


def test_a_file_with_nan_is_listed_unless_it_was_mixed_with_others(train, monkeypatch):
    def listed():
        run = train('toy', [GUARD], dataset=dict(faults={5: 'nan'}))
        return [Path(one['list']).read_text() for one in run.events('exclude', 'write')]

    assert listed() == ['data/image_0005.png\n']
    monkeypatch.setattr('mmoom.integrations.mmengine.batch.mixes_images', lambda _: True)
    assert listed() == []


def test_what_cannot_work_is_refused_by_name(train, sets, tmp_path):
    whole, listed, _ = sets
    everything = write_list(tmp_path / 'all.txt', *(f'{number}.png' for number in range(10)))
    repeated = DATASETS.build(dict(type='RepeatDataset', times=2, dataset=whole))
    for path, settings, words in [
        (tmp_path / 'absent.txt', loading(whole), "absent.txt can't be read"),
        (everything, loading(whole), 'lists every sample'),
        (listed, {}, 'records name no file'),
        (listed, loading(repeated), 'RepeatDataset has counted its samples'),
        (listed, dict(train_dataloader=DataLoader(repeated)), 'was built already'),
    ]:
        with pytest.raises(TrainingStopped, match=words):
            train('toy', [hook(path)], **settings)
    with pytest.raises(ValueError, match=r"such as 'bad\.txt', not True"):
        NaNSkipHook(exclude=True)
