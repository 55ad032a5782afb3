"""DivergenceHook through the Runner, and what NaNSkipHook says without it."""

import functools

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from torch import nn

from mmoom import DivergenceHook, TrainingStopped
from tests.support import amp, faults, recipes, runs
from tests.support.data import file_name
from tests.support.recipes import SGD, Network, Recipe, error_of
from tests.support.runs import ALL_HOOKS, DIVERGENCE, Call, assert_same
from tests.support.toy import Toy

EMA = dict(type='EMAHook', momentum=0.1)
SAVING = dict(type='CheckpointHook', by_epoch=False)
NAN_SKIP = dict(type='NaNSkipHook')


def bright(*iterations):
    return dict(dataset=dict(faults={2 * iteration + 1: 'bright' for iteration in iterations}))


def loss_times(factor, iterations):
    return faults.Inject('criterion', iterations, lambda loss: loss * factor)


def ema_of(run):
    return next(hook for hook in run.runner.hooks if hasattr(hook, 'ema_model')).ema_model


def actions(run):
    return [
        (e['action'], e['iter'])
        for e in run.events('divergence')
        if e['action'] not in ('summary', 'scale')
    ]


class Burst(Hook):
    """The learning rate is this many times too high in these iterations."""

    def __init__(self, iterations, factor=1e12):
        self.iterations, self.factor = iterations, factor

    def before_train_iter(self, runner, **_):
        group = runner.optim_wrapper.optimizer.param_groups[0]
        self.rate = group['lr']
        group['lr'] *= self.factor if runner.iter in self.iterations else 1

    def after_train_iter(self, runner, **_):
        runner.optim_wrapper.optimizer.param_groups[0]['lr'] = self.rate


def with_outliers(field, places, factor=1e3):
    """The first sample of these batches has far larger values."""

    def batch(at, rng):
        found = recipes.regression(at, rng)
        found[field][0] *= factor if at in places else 1
        return found

    return batch


class WithoutFirst(faults.AroundStep):
    def __init__(self, iterations):
        super().__init__()
        self.iterations = iterations

    def around(self, runner, step, data, optim_wrapper):
        start = int(runner.iter in self.iterations)
        return step({key: data[key][start:] for key in data}, optim_wrapper=optim_wrapper)


class States(Hook):
    """All that a rewind restores, before each iteration."""

    priority = 'LOW'

    def __init__(self):
        self.seen = []

    def before_train_iter(self, runner, **_):
        run, scaler = runs.Run(runner), getattr(runner.optim_wrapper, 'loss_scaler', None)
        state = {**run.weights, **run.optimizer_state, **ema_of(run).state_dict()}
        state.update(
            {k: torch.tensor(v) for k, v in (scaler.state_dict() if scaler else {}).items()}
        )
        self.seen.append({name: value.clone() for name, value in state.items()})


@pytest.mark.parametrize('at', [pytest.param((2,), marks=pytest.mark.quick), (12, 13, 18)])
@pytest.mark.toolbox
def test_bright_images_leave_the_weights_of_a_run_that_never_saw_them(train, at):
    settings = dict(iters=20, size=64)
    run = train('faster_rcnn', [DIVERGENCE], **settings, **bright(*at))
    assert actions(run) == [('skip', iteration + 1) for iteration in at]
    assert_same(run.weights, train('faster_rcnn', [faults.Omit(at)], **settings).weights)
    message = run.events('divergence')[0]['message']
    assert f'{file_name(2 * at[0] + 1)} has values up to 56,320, where others reach 220' in message
    assert 'times the usual' in message


@pytest.mark.parametrize('window', [1, 3])
@pytest.mark.parametrize('weight', [1e-4, 1, 1e4])
def test_a_spike_whose_update_overshoots_leaves_no_trace_on_any_scale(tmp_path, window, weight):
    recipe = Recipe(
        with_outliers('inputs', [15, 17]),
        dict(SGD, lr=0.01 / weight),
        model=functools.partial(Network, weight),
        iters=21,
        optim=dict(accumulative_counts=window),
    )
    run = recipe.train(tmp_path / 'hooks', [*ALL_HOOKS, DIVERGENCE, EMA])
    reference = recipe.train(tmp_path / 'stock', [EMA, faults.Omit([15, 17])])
    assert actions(run) == [('skip', 16), ('skip', 18)]
    assert "its update raised this batch's loss from" in run.log and not run.events('rollback')
    assert_same(run.weights, reference.weights)
    assert_same(run.optimizer_state, reference.optimizer_state)
    assert_same(ema_of(run).state_dict(), ema_of(reference).state_dict())


def test_after_three_skips_a_harmful_sample_costs_only_itself(tmp_path):
    places = [15, 20, 25, 30, 35]
    recipe = Recipe(with_outliers('inputs', places), SGD, iters=40)
    run = recipe.train(tmp_path / 'hooks', [DIVERGENCE])
    reference = recipe.train(
        tmp_path / 'stock', [WithoutFirst(places[3:]), faults.Omit(places[:3])]
    )
    assert_same(run.weights, reference.weights)
    events = [*run.events('divergence', 'skip'), *run.events('data', 'leave_out')]
    blamed = [[sample['file'] for sample in e['samples'] if sample['flaws']] for e in events]
    assert blamed == [['sample 1 of the batch']] * 5


def test_a_wrong_target_whose_own_loss_falls_is_undone_at_the_next_batch(tmp_path):
    recipe = Recipe(with_outliers('targets', [30, 50], 1e7), dict(SGD, lr=1e-4), iters=60)
    run = recipe.train(tmp_path / 'hooks', [DIVERGENCE])
    events = run.events('divergence', 'rewind')
    assert [(e['iter'], e['to'], e['lr_scale']) for e in events] == [(32, 31, 1), (52, 51, 1)]
    assert_same(run.weights, recipe.train(tmp_path / 'stock', [faults.Omit([30, 50])]).weights)


def test_an_image_that_only_spoils_batchnorms_statistics_is_skipped(train):
    run = train('toy', [DIVERGENCE], iters=16, **bright(13))
    [event] = run.events('divergence', 'skip')
    assert (event['where'], event['module']) == ('variance', 'backbone.0.1')
    assert_same(run.weights, train('toy', [faults.Omit([13])], iters=16).weights)


@pytest.mark.parametrize('kind', ['NaN', 'NaN weights', 'AMP', 'accumulation'])
def test_a_run_that_diverges_gets_its_whole_state_back(train, monkeypatch, kind):
    optim = dict(optimizer=dict(type='AdamW', lr=1e-3))
    if kind == 'AMP':
        amp.enable(monkeypatch)
        optim.update(type='AmpOptimWrapper', loss_scale=dict(init_scale=4.0, growth_interval=7))
    optim.update(accumulative_counts=2 if kind == 'accumulation' else 1)
    states, spoil = States(), Burst([43], float('inf') if kind == 'NaN weights' else 1e25)
    run = train('toy', [DIVERGENCE, EMA, states, spoil], iters=52, batch=8, optim=optim)
    [event] = run.events('divergence', 'rewind')
    assert (event['iter'], event['to']) == (45 if kind == 'NaN weights' else 47, 21)
    before, after = states.seen[20], states.seen[event['iter']]
    # The EMA has taken one more step, with the weights that were put back.
    expected = {
        name: value.lerp(before[name[7:]], 0.1)
        if name[7:] in dict(run.model.named_parameters()) and name.startswith('module.')
        else value
        for name, value in before.items()
        if name != 'steps' and not (name.startswith('module.') and '.1.' in name[16:])
    }
    assert_same({name: after[name] for name in expected}, expected, atol=1e-6)
    assert after['steps'] == before['steps'] + 1 and event['lr_scale'] == 1
    assert actions(run)[-1][0] == 'rewind'


def faulty_schedule(start):
    """It ruins the model without a NaN, and is then too slow to mend it."""
    return recipes.rate(lambda at: 0.01 if at < start else 1.0 if at < start + 5 else 1e-5)


@pytest.mark.parametrize('weight', [1e-4, 1, 1e4])
def test_a_loss_that_stays_high_is_rewound_on_any_scale(tmp_path, weight):
    recipe = Recipe(
        hooks=[faulty_schedule(100)], model=functools.partial(Network, weight), iters=170
    )
    run = recipe.train(tmp_path / 'hooks', [DIVERGENCE])
    assert len(run.events('divergence', 'rewind')) == 1
    assert error_of(run) < 1 < 30 < error_of(recipe.train(tmp_path / 'stock'))


@pytest.mark.parametrize(
    'change',
    [
        lambda head: head.reset_parameters(),
        lambda head: head.weight.data[2].fill_(7),
        lambda head: setattr(head.weight, 'data', head.weight.data.flip(0)),
        lambda head: setattr(head, 'weight', nn.Parameter(head.weight.data * 0)),
        lambda head: head.mask[1].fill_(False),
    ],
    ids=['reset', 'one row through data', 'another order', 'a new parameter', 'a buffer'],
)
def test_a_rewind_keeps_what_a_hook_has_changed_since(tmp_path, change):
    left = {}

    def with_mask():
        model = Network()
        model.heads[1].register_buffer('mask', torch.ones(4, dtype=torch.bool))
        return model

    def edit(model):
        change(model.heads[1])  # no batch trains this head
        left.update({name: one.clone() for name, one in model.heads[1].state_dict().items()})

    hooks = [recipes.at(95, edit), faulty_schedule(100)]
    run = Recipe(hooks=hooks, model=with_mask, iters=170).train(tmp_path, [DIVERGENCE])
    [event] = run.events('divergence', 'rewind')
    assert event['to'] < 95 and error_of(run) < 1
    assert_same(run.model.heads[1].state_dict(), left)


def test_weights_that_a_hook_changes_in_every_step_are_still_rewound(tmp_path):
    def decay(model):
        for parameter in model.parameters():
            parameter.data.mul_(0.9999)

    recipe = Recipe(hooks=[recipes.at(range(170), decay), faulty_schedule(100)], iters=170)
    assert error_of(recipe.train(tmp_path, [DIVERGENCE])) < 1


def test_weights_that_a_hook_makes_non_finite_are_not_rewound(train):
    spoil = recipes.at(5, lambda model: model.head.weight.data.fill_(torch.nan))
    with pytest.raises(TrainingStopped, match=r'head\.weight are non-finite'):
        train('toy', [DIVERGENCE, spoil], iters=8)


def test_a_stretch_of_hard_batches_is_no_divergence(train):
    hard = [at for at in range(40, 60) if 2 <= at % 10 < 8]
    hooks = [faults.Inject('criterion', hard, lambda loss: loss + 25)]
    run = train('toy', [DIVERGENCE, *hooks], iters=62)
    assert not actions(run)
    assert_same(run.weights, train('toy', iters=62).weights)


def test_a_dark_first_batch_makes_no_image_bright(train):
    def darken(packed):
        is_first = packed['data_samples'].img_id < 2
        return dict(packed, inputs=packed['inputs'] // 20) if is_first else packed

    hooks = [DIVERGENCE, loss_times(10, [12])]
    assert not actions(train('toy', hooks, iters=14, dataset=dict(transforms=[darken])))


@MODELS.register_module(force=True)
class WideHead(Toy):
    """Its gradients' sum is hundreds of times their norm."""

    def __init__(self):
        super().__init__(depth=1)
        sides = (8, 512, 512, 512, 3)
        layers = [(nn.Tanh(), nn.Linear(*pair)) for pair in zip(sides, sides[1:])]
        self.head = nn.Sequential(*(layer for pair in layers for layer in pair))


def test_a_resume_that_adds_amp_raises_no_alarm(train, monkeypatch, tmp_path):
    amp.enable(monkeypatch)
    model, optim = dict(type='WideHead'), dict(type='AmpOptimWrapper')
    train(model, [DIVERGENCE, dict(SAVING, interval=15)], iters=15, work_dir=tmp_path)
    run = train(model, [DIVERGENCE], iters=18, work_dir=tmp_path, resume=True, optim=optim)
    assert run.runner.iter == 18 and not actions(run)


def test_a_stop_does_not_suggest_the_hook_that_is_there(train):
    with pytest.raises(TrainingStopped, match='give DivergenceHook lr_scale') as stop:
        train('toy', [DIVERGENCE, faults.Inject('head', range(2, 30), faults.to_nan)], iters=30)
    assert 'Add dict' not in str(stop.value)


def test_the_rate_is_halved_from_the_second_rewind_on_and_stays_so_after_a_resume(train, tmp_path):
    rates = []

    def note_rates(runner):
        optimizer, step = runner.optim_wrapper.optimizer, runner.optim_wrapper.optimizer.step

        def noting_step():
            rates.append(optimizer.param_groups[0]['lr'])
            step()

        noting_step._with_counter = True  # or the scheduler warns
        optimizer.step = noting_step

    schedule = [dict(type='MultiStepLR', by_epoch=False, milestones=[32], gamma=0.1, end=99)]
    hooks = [dict(SAVING, interval=30), Call(before_train=note_rates)]
    settings = dict(work_dir=tmp_path / 'run', param_scheduler=schedule, batch=8)
    run = train('toy', [DIVERGENCE, *hooks, Burst([12, 24], float('inf'))], iters=30, **settings)
    assert [e['lr_scale'] for e in run.events('divergence', 'rewind')] == [1, 0.5]
    assert 'the learning rate is now 0.5 of' in run.log and (rates[13], rates[-1]) == (1e-3, 5e-4)
    run = train('toy', [dict(DIVERGENCE, lr_scale=0.2), *hooks], iters=34, resume=True, **settings)
    assert rates[-4:] == pytest.approx([1e-4, 1e-4, 1e-5, 1e-5])
    assert list(run.runner.message_hub.get_scalar('train/lr').data[0][-4:]) == rates[-4:]
    assert 'lr: 1.0000e-05' in run.log


def test_rewound_steps_leave_the_logged_averages(tmp_path):
    recipe = Recipe(
        hooks=[faulty_schedule(100)], iters=170, optim=dict(clip_grad=dict(max_norm=1e9))
    )
    run = recipe.train(tmp_path, [DIVERGENCE])
    [event] = run.events('divergence', 'rewind')
    for name in ('loss', 'grad_norm'):
        values = run.runner.message_hub.get_scalar(f'train/{name}').data[0]
        assert len(values) == 170 - (event['iter'] - event['to'] + 1)
        assert values[60:].max() < values[0]


@pytest.mark.slow
def test_a_run_that_no_rate_helps_stops_with_good_weights(train, tmp_path):
    with pytest.raises(TrainingStopped, match=r'even at 0\.0039 of the learning rate') as stop:
        train(
            'toy', [DIVERGENCE, Burst(range(12, 200), 1e28)], iters=112, batch=8, work_dir=tmp_path
        )
    [file] = tmp_path.glob('mmoom_iter_*.pth')
    assert f'good weights are in {file}' in str(stop.value)
    assert torch.load(file, weights_only=False)['state_dict']['head.weight'].abs().max() < 100


def test_bright_images_that_keep_coming_stop_the_run_and_blame_the_data(train):
    with pytest.raises(TrainingStopped, match=r'20 of the last 70 samples were bad.*values up to'):
        train('toy', [DIVERGENCE], iters=40, **bright(*range(12, 40)))


def test_a_loss_weight_that_ruins_every_update_stops_the_run_with_sound_weights(tmp_path):
    leap = recipes.at(30, lambda model: setattr(model, 'weight', 1e6))
    with pytest.raises(TrainingStopped, match=r'20 batches in a row were spikes.*raised this'):
        Recipe(optimizer=SGD, hooks=[leap], iters=60).train(tmp_path, [DIVERGENCE])


def test_with_a_full_host_spikes_are_still_skipped_and_a_divergence_stops(train, monkeypatch):
    monkeypatch.setattr('mmoom.divergence.kept_states.share_of_free_memory', lambda: 0)
    run = train('toy', [DIVERGENCE], iters=14, **bright(12))
    assert actions(run) == [('warn', 1), ('skip', 13)]
    with pytest.raises(TrainingStopped, match=r'(?s)no room for a state.*may be spoiled'):
        train('toy', [DIVERGENCE, Burst([3], float('inf'))], iters=6)


@pytest.mark.parametrize('model', ['rtmdet', 'yolox', 'detr', 'retinanet'])
@pytest.mark.slow
def test_a_healthy_run_is_untouched_by_warm_up_empty_images_and_larger_ones(train, model):
    empty = dict.fromkeys([*range(6), 30, 31, 40], 'empty')
    settings = dict(
        iters=24,
        size=64,
        dataset=dict(faults=empty, sizes=dict.fromkeys(range(42, 48), 128)),
        param_scheduler=[dict(type='LinearLR', start_factor=1e-3, by_epoch=False, end=12)],
    )
    run = train(model, [DIVERGENCE], **settings)
    assert not run.events('divergence')
    assert_same(run.weights, train(model, [], **settings).weights)


def test_what_is_normal_is_in_the_checkpoint(train, tmp_path):
    hooks, folder = [DIVERGENCE, dict(SAVING, interval=15)], tmp_path / 'run'
    train('toy', hooks, iters=15, work_dir=folder)
    run = train('toy', [*hooks, loss_times(1e3, [15])], iters=18, work_dir=folder, resume=True)
    assert 'iteration 16 stands out' in run.log and '(mostly loss_cls), ' in run.log


def test_without_the_hook_a_spike_trains_and_a_later_stop_names_it(train):
    spike = [loss_times(1e4, [12])]
    assert_same(
        train('toy', [NAN_SKIP, *spike], iters=14).weights, train('toy', spike, iters=14).weights
    )
    hooks = [dict(NAN_SKIP, max_consecutive=2), faults.Inject('head', [14, 15], faults.to_nan)]
    with pytest.raises(TrainingStopped) as stop:
        train('toy', hooks, iters=16, changes=dict(frozen_norm=True, depth=1), **bright(12))
    said = str(stop.value)
    assert 'Iteration 13 trained on a spike' in said and f'{file_name(25)} has values' in said
    assert 'mmoom.DivergenceHook' in said and 'good weights' not in said


def test_a_retry_in_fp32_is_given_up_if_it_would_ruin_batchnorms_statistics(train, monkeypatch):
    amp.enable(monkeypatch)

    def settings():
        return dict(iters=15, optim=dict(type='AmpOptimWrapper', loss_scale=dict(init_scale=4.0)))

    overflow = faults.Inject('backbone.0.0', [12], lambda values: values * 1e6)
    run = train('toy', [NAN_SKIP, overflow], **settings())
    assert "would have ruined BatchNorm's statistics" in run.events('non_finite')[0]['message']
    assert_same(run.weights, train('toy', [faults.Omit([12])], **settings()).weights)


@pytest.mark.parametrize('scale', [0, -1, '0.5', True, float('inf')])
def test_a_wrong_lr_scale_is_refused_at_once(scale):
    with pytest.raises(ValueError, match='lr_scale must be a number above 0'):
        DivergenceHook(lr_scale=scale)
