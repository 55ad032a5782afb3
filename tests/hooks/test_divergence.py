"""DivergenceHook through the Runner, and what NaNSkipHook says without it."""

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from torch import nn

from mmoom import DivergenceHook, TrainingStopped
from tests.support import amp, faults, runs
from tests.support.data import file_name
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


class Spoil(Hook):
    """Multiplies the head's weights before these iterations, as a bad update would."""

    def __init__(self, iterations, factor=1e6):
        self.iterations, self.factor = iterations, factor

    def before_train_iter(self, runner, **_):
        if runner.iter in self.iterations:
            for parameter in faults.inner(runner).head.parameters():
                parameter.data *= self.factor
            faults.inner(runner).head.bias.data += torch.tensor([1, 0, 0.0]).to(parameter) * 1e5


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


@pytest.mark.parametrize('at', [(2,), (12, 13, 14, 15, 18)])
def test_bright_images_leave_the_weights_of_a_run_that_never_saw_them(train, at):
    settings = dict(iters=20, size=64)
    run = train('faster_rcnn', [DIVERGENCE], **settings, **bright(*at))
    assert actions(run) == [('skip', iteration + 1) for iteration in at]
    assert_same(run.weights, train('faster_rcnn', [faults.Omit(at)], **settings).weights)
    message = run.events('divergence')[0]['message']
    assert f'{file_name(2 * at[0] + 1)} has values up to 56,320, where others reach 220' in message
    assert 'times the usual' in message


@pytest.mark.parametrize('window', [1, 3])
def test_a_smaller_spike_after_a_larger_one_leaves_no_trace_either(train, window):
    settings = dict(iters=21, optim=dict(accumulative_counts=window))
    hooks = [*ALL_HOOKS, DIVERGENCE, EMA, loss_times(1e8, [15]), loss_times(1e3, [17])]
    run, reference = (
        train('toy', hooks, **settings),
        train('toy', [EMA, faults.Omit([15, 17])], **settings),
    )
    assert actions(run) == [('skip', 16), ('skip', 18)] and '(mostly loss_cls), ' in run.log
    assert_same(run.weights, reference.weights)
    assert_same(run.optimizer_state, reference.optimizer_state)
    assert_same(ema_of(run).state_dict(), ema_of(reference).state_dict())


def test_an_image_that_only_spoils_batchnorms_statistics_is_skipped(train):
    run = train('toy', [DIVERGENCE], iters=16, **bright(13))
    [event] = run.events('divergence', 'skip')
    assert (event['where'], event['module']) == ('variance', 'backbone.0.1')
    assert_same(run.weights, train('toy', [faults.Omit([13])], iters=16).weights)


def test_a_sample_that_looks_sound_is_found_by_its_own_loss(train):
    def weigh_one_sample(runner):
        forward = runner.model.forward

        def weighted(inputs, data_samples, mode):
            factor = 1e5 if any(sample.img_id == 53 for sample in data_samples) else 1
            return {name: factor * one for name, one in forward(inputs, data_samples, mode).items()}

        runner.model.forward = weighted

    run = train('toy', [DIVERGENCE, Call(before_train=weigh_one_sample)], iters=15, batch=4)
    [event] = run.events('divergence', 'skip')
    assert [s['file'] for s in event['samples'] if s['flaws']] == [f'data/{file_name(53)}']


@pytest.mark.parametrize('kind', ['spikes', 'NaN weights', 'AMP', 'accumulation'])
def test_a_run_that_diverges_gets_its_whole_state_back(train, monkeypatch, kind):
    optim = dict(optimizer=dict(type='AdamW', lr=1e-3))
    if kind == 'AMP':
        amp.enable(monkeypatch)
        optim.update(type='AmpOptimWrapper', loss_scale=dict(init_scale=4.0, growth_interval=7))
    optim.update(accumulative_counts=2 if kind == 'accumulation' else 1)
    states, spoil = States(), Spoil([45], float('nan') if kind == 'NaN weights' else 100)
    run = train('toy', [DIVERGENCE, EMA, spoil, states], iters=52, batch=8, optim=optim)
    [event] = run.events('divergence', 'rewind')
    assert (event['iter'], event['to']) == (46 if kind == 'NaN weights' else 48, 21)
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


def test_a_slow_rise_of_the_loss_is_rewound_too(train):
    def drift(runner):
        if 45 <= runner.iter < 62:
            runner.model.head.bias.data[:2] *= 1.5
            runner.model.head.bias.data[0] += 1

    settings = dict(iters=75, batch=6)
    run = train('toy', [DIVERGENCE, Call(before_train_iter=drift)], **settings)
    assert 'the loss rose from' in run.events('divergence', 'rewind')[0]['message']
    assert not run.events('divergence', 'skip')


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
    run = train('toy', [DIVERGENCE, *hooks, Spoil([12, 24])], iters=30, **settings)
    assert [e['lr_scale'] for e in run.events('divergence', 'rewind')] == [1, 0.5]
    assert 'the learning rate is now 0.5 of' in run.log and (rates[12], rates[-1]) == (1e-3, 5e-4)
    train('toy', [dict(DIVERGENCE, lr_scale=0.2), *hooks], iters=34, resume=True, **settings)
    assert rates[-4:] == pytest.approx([1e-4, 1e-4, 1e-5, 1e-5])


def test_a_run_that_no_rate_helps_stops_with_good_weights(train, tmp_path):
    with pytest.raises(TrainingStopped, match=r'even at 0\.0039 of the learning rate') as stop:
        train('toy', [DIVERGENCE, Spoil(range(12, 200))], iters=112, batch=8, work_dir=tmp_path)
    [file] = tmp_path.glob('mmoom_iter_*.pth')
    assert f'good weights are in {file}' in str(stop.value)
    assert torch.load(file, weights_only=False)['state_dict']['head.weight'].abs().max() < 100


def test_bright_images_that_keep_coming_stop_the_run_and_blame_the_data(train):
    with pytest.raises(TrainingStopped, match=r'20 batches in a row were spikes.*bad data'):
        train('toy', [DIVERGENCE], iters=40, **bright(*range(12, 40)))


def test_a_loss_that_stays_larger_becomes_the_new_normal(train):
    optim = dict(optimizer=dict(type='Adam', lr=1e-4))
    run = train('toy', [DIVERGENCE, loss_times(500, range(12, 99))], iters=60, optim=optim)
    assert actions(run) == [*(('skip', at) for at in range(13, 32)), ('warn', 32)]


def test_with_a_full_host_spikes_are_still_skipped_and_a_divergence_stops(train, monkeypatch):
    monkeypatch.setattr('mmoom.divergence.kept_states.share_of_free_memory', lambda: 0)
    run = train('toy', [DIVERGENCE], iters=14, **bright(12))
    assert actions(run) == [('warn', 1), ('skip', 13)]
    with pytest.raises(TrainingStopped, match=r'(?s)no room for a state.*may be spoiled'):
        train('toy', [DIVERGENCE, Spoil([3], float('nan'))], iters=6)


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
    assert actions(run)[-1:] == [('skip', 16)]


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
