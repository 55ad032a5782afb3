"""One line for all five hooks."""

import inspect
import itertools

import pytest

import mmoom
from mmoom.hooks.base import options_of
from tests.support.runs import assert_same, build

GUARD = dict(type='mmoom.GuardHook')
PARTS = ['NaNSkipHook', 'DivergenceHook', 'AutoBatchHook', 'MemoryLeakHook', 'ResumeHook']
NAN = dict(faults={5: 'nan'})


def our_hooks(run):
    names = [type(hook).__name__ for hook in run.runner.hooks]
    return sorted(name for name in names if name in PARTS)


def arguments_of(run):
    return {k: v for one in options_of(run.runner).values() for k, v in vars(one).items()}


@pytest.mark.parametrize('priority', [{}, dict(priority='LOWEST')], ids=['usual', 'lowest'])
def test_it_trains_as_the_five_hooks_do(train, priority):
    run = train('toy', [dict(GUARD, **priority)], dataset=NAN, val={'length': 2})
    listed = train('toy', [dict(type=name) for name in PARTS], dataset=NAN, val={'length': 2})
    assert our_hooks(run) == sorted(PARTS)
    assert [event['iter'] for event in run.events('non_finite', 'skip')] == [3]
    assert len(run.events('run', 'start')) == 1
    assert_same(run.weights, listed.weights)


def test_it_takes_every_argument_of_its_parts():
    def defaults(name):
        parameters = inspect.signature(getattr(mmoom, name).__init__).parameters
        return {key: one.default for key, one in parameters.items()}

    assert defaults('GuardHook') == {k: v for name in PARTS for k, v in defaults(name).items()}


@pytest.mark.parametrize('order', list(itertools.permutations(range(3)))[::2])
def test_a_part_beside_it_sets_the_arguments_that_it_names(train, order):
    hooks = [
        dict(GUARD, max_consecutive=7, max_share=0.4, exact_only=True, interval=900),
        dict(type='mmoom.NaNSkipHook', max_consecutive=3),
        dict(type='mmoom.AutoBatchHook', exact_only=False),
    ]
    run = train('toy', [hooks[place] for place in order], iters=1)
    wanted = dict(max_consecutive=3, max_share=0.4, exact_only=False, interval=900)
    assert wanted.items() <= arguments_of(run).items() and our_hooks(run) == sorted(PARTS)


def test_an_advised_line_can_be_pasted_beside_the_same_hook(train):
    hooks = [dict(type='DivergenceHook'), dict(type='DivergenceHook', lr_scale=0.5)]
    assert arguments_of(train('toy', hooks, iters=1))['lr_scale'] == 0.5


def test_its_limit_holds_in_a_test_run_beside_a_plain_part(tmp_path):
    hooks = [dict(type='AutoBatchHook'), dict(GUARD, memory_limit='100KiB')]
    run = build('toy', hooks, work_dir=tmp_path, val=dict(length=16, batch=16))
    assert run.runner.test() == {'test/count': 16}
    assert [event['phase'] for event in run.events('oom', 'split')] == ['test']


def test_a_checkpoint_that_a_script_loads_first_keeps_its_state(train, tmp_path):
    saving = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=4))
    first = train('toy', [GUARD], dataset=dict(NAN, length=12), default_hooks=saving)
    run = build('toy', [GUARD], work_dir=first.runner.work_dir, iters=6, dataset=NAN)
    with pytest.MonkeyPatch.context() as patch:  # torch refuses mmengine's own checkpoints
        patch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
        run.runner.resume(f'{first.runner.work_dir}/iter_4.pth')
    run.runner.train()
    assert run.events('resume') and 'skipped_batches: 1' in run.log  # from before the checkpoint


@pytest.mark.parametrize(
    ('arguments', 'error', 'words'),
    [
        (dict(memory_limt='6GiB'), TypeError, "'memory_limt'. Did you mean memory_limit?"),
        (dict(colour=1), TypeError, 'It takes max_consecutive, max_share'),
        (dict(max_consecutive=0), ValueError, 'max_consecutive must be'),
        (dict(memory_limit='much'), ValueError, 'GiB'),
    ],
)
def test_a_wrong_argument_fails_when_the_hook_is_built(arguments, error, words):
    with pytest.raises(error) as caught:
        mmoom.GuardHook(**arguments)
    assert words in str(caught.value)


def test_a_test_run_needs_neither_the_training_set_nor_its_list(tmp_path):
    absent = dict(dataset=dict(type='BaseDataset', ann_file='absent.json'))
    hooks = [dict(GUARD, exclude='absent.txt')]
    run = build('toy', hooks, work_dir=tmp_path, val=dict(length=2), train_dataloader=absent)
    assert run.runner.test() == {'test/count': 2}
