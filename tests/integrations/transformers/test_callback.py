"""GuardCallback in Hugging Face's Trainer, beyond tests/integrations/test_contract.py."""

import gc
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mmoom import TrainingStopped
from mmoom.cli import main
from mmoom.events.file import read_events
from mmoom.memory.tensor_meter import TensorMeter
from tests.support import card
from tests.support.faults import fail_allocation
from tests.support.integrations.job import Job
from tests.support.plain import limited_to
from tests.support.runs import assert_same

transformers = pytest.importorskip('transformers', minversion='5')

from mmoom.integrations.transformers.train_step import TrainingStep  # noqa: E402
from mmoom.transformers import GuardCallback  # noqa: E402
from tests.support.integrations import transformers_trainer as driver  # noqa: E402


def llama(dropout=0.0):
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=64, num_attention_heads=2)
    config = transformers.LlamaConfig(num_hidden_layers=4, attention_dropout=dropout, **sizes)
    return transformers.LlamaForCausalLM(config)


def texts(count=6, nan=(), length=8):
    """Each batch and each sample has its own number of labels."""
    drawn, batches = dict(generator=torch.Generator().manual_seed(0)), []
    for index in range(count):
        embeds = torch.randn(4, length, 16, **drawn) * (math.nan if index in nan else 1)
        labels = torch.randint(32, (4, length), **drawn)
        for row in range(4):
            labels[row, : (index + row) % 6] = -100
        batches.append(dict(inputs_embeds=embeds, labels=labels))
    return batches


@pytest.fixture
def train(tmp_path):
    def run(batches, options=None, model=None, omit=(), callbacks=(), resume=None, **arguments):
        folder = tmp_path / f'run{len(list(tmp_path.iterdir()))}'
        folder.mkdir()
        guards = [] if options is None else [GuardCallback(**options)]
        trainer = driver.build(
            folder, model or llama(), batches, [*callbacks, *guards], **arguments
        )
        trainer.omit = omit
        trainer.output = trainer.train(resume_from_checkpoint=resume)
        return trainer

    return run


def logged(trainer, key='loss'):
    return [entry.get(key) for entry in trainer.state.log_history if 'loss' in entry]


def events(trainer, kind):
    [path] = Path(trainer.args.output_dir).glob('*/mmoom/events_rank0.jsonl')
    return [event for event in read_events(path) if event['kind'] == kind]


def assert_same_run(trainer, reference, atol=0.0):
    assert_same(trainer.model.state_dict(), reference.model.state_dict(), atol)
    assert logged(trainer, 'learning_rate') == logged(reference, 'learning_rate')


def test_the_logged_loss_is_the_mean_over_the_tokens_that_trained(train):
    batches, settings = texts(8, nan=(1, 4, 5)), dict(learning_rate=0.0, logging_steps=2)
    trainer = train(batches, {}, **settings)
    model = llama()
    counts = [int((one['labels'][:, 1:] != -100).sum()) for one in batches]
    losses = [model(**one).loss.item() for one in batches]

    def mean(indices):
        shares = {index: counts[index] / (counts[index] + counts[index ^ 1]) for index in indices}
        return sum(losses[index] * shares[index] for index in shares) / sum(shares.values())

    assert logged(trainer) == pytest.approx([mean([0, 2, 3]), mean([6, 7])], rel=1e-5)
    assert trainer.output.training_loss == pytest.approx(mean([0, 2, 3, 6, 7]), rel=1e-5)
    assert logged(trainer, 'skipped_batches') == [1, 3]


def test_a_window_that_was_skipped_whole_has_no_update_and_repeats_the_loss(train):
    class Norms(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(model.lm_head.weight.grad.norm())

    norms = []
    trainer = train(texts(8, nan=(0, 1, 4, 5)), {}, callbacks=[Norms()])
    first, second = logged(trainer)[1::2]
    assert logged(trainer) == pytest.approx([0, first, first, second])
    assert trainer.output.training_loss == pytest.approx((first + second) / 2)
    assert [norm is None for norm in logged(trainer, 'grad_norm')] == [True, False] * 2
    assert len(norms) == 2


def test_batches_without_labels_train_as_in_the_stock_run(train):
    batches = texts(30)
    for batch in batches[1::2]:
        batch['labels'].fill_(-100)
    settings = dict(gradient_accumulation_steps=1, logging_steps=3)
    trainer, stock = train(batches, {}, **settings), train(batches, **settings)
    assert_same_run(trainer, stock)
    assert logged(trainer) == logged(stock) and not events(trainer, 'non_finite')


def test_half_the_memory_gives_the_same_weights_and_log(train):
    batches = texts(length=128)
    with TensorMeter() as meter:
        stock = train(batches, model=llama(0.1))
    with limited_to(meter.peak / 2) as options:
        trainer = train(batches, options, llama(0.1))
    assert_same_run(trainer, stock)
    assert logged(trainer) == logged(stock)
    assert events(trainer, 'oom')[0]['action'] in ('recompute', 'offload')


def test_a_split_batch_is_weighted_by_its_tokens(train):
    def at_most_two(module, args, output):
        if torch.is_grad_enabled() and len(output) > 2:
            fail_allocation()

    model = llama()
    model.lm_head.register_forward_hook(at_most_two)
    settings = dict(optim='sgd', max_grad_norm=0.0, learning_rate=0.1)
    trainer, stock = train(texts(), {}, model, **settings), train(texts(), **settings)
    assert_same_run(trainer, stock, atol=1e-6)
    assert logged(trainer) == pytest.approx(logged(stock), rel=1e-5)
    assert logged(trainer, 'split_batches')[-1] == 6


def test_bf16_and_activation_checkpointing_change_nothing(train):
    settings = dict(bf16=True, activation_checkpointing=True)
    trainer = train(texts(nan=(3,)), {}, llama(0.1), **settings)
    assert_same_run(trainer, train(texts(), model=llama(0.1), omit=(3,), **settings))


class LossScale(transformers.TrainerCallback):
    def on_train_begin(self, *_, optimizer, **__):
        optimizer.scaler._init_scale = 2.0**22


@card.needs_cuda
def test_in_fp16_the_scaler_drops_the_same_updates(train):
    settings = dict(fp16=True, callbacks=[LossScale()])
    trainer, stock = train(texts(16), {}, **settings), train(texts(16), **settings)
    assert_same_run(trainer, stock)
    assert 2**10 < trainer.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale()
    assert events(trainer, 'non_finite')[0]['action'] == 'overflow'


@card.needs_cuda
@pytest.mark.parametrize('bad', [(0, 1), (2, 3)])
def test_in_fp16_a_whole_window_can_be_skipped(train, bad):
    settings = dict(fp16=True, lr_scheduler_type='constant')
    trainer = train(texts(nan=bad), {}, **settings)
    stock = train([one for index, one in enumerate(texts()) if index not in bad], **settings)
    assert_same(trainer.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize('restores_callbacks', [False, True])
def test_its_state_is_resumed_from_the_trainers_checkpoint(train, restores_callbacks):
    settings = dict(save_strategy='steps', save_steps=2)
    batches = texts(8, nan=(1, 6))
    whole = train(batches, {}, **settings)
    checkpoint = f'{whole.args.output_dir}/checkpoint-2'
    settings.update(restore_callback_states_from_checkpoint=restores_callbacks)
    resumed = train(batches, {}, resume=checkpoint, **settings)
    assert_same_run(resumed, whole)
    assert logged(resumed, 'skipped_batches')[-1] == 2
    assert events(resumed, 'non_finite')[0]['iter'] == 7


def test_it_can_be_added_to_a_run_and_removed_from_one(train):
    settings = dict(save_strategy='steps', save_steps=1)
    stock = train(texts(), **settings)
    added = train(texts(), {}, resume=f'{stock.args.output_dir}/checkpoint-1', **settings)
    checkpoint = Path(added.args.output_dir) / 'checkpoint-2'
    stored = json.loads((checkpoint / 'trainer_state.json').read_text())
    assert stored['stateful_callbacks']['GuardCallback']['mmoom']['iteration'] == 4
    assert_same_run(train(texts(), resume=str(checkpoint), **settings), stock)


def test_a_stored_state_opens_whole(train):
    sample = json.loads(
        (Path(__file__).parents[2] / 'formats/transformers_callback_v2.json').read_text()
    )
    settings = dict(save_strategy='steps', save_steps=1)
    file = Path(train(texts(), **settings).args.output_dir) / 'checkpoint-1/trainer_state.json'
    state = json.loads(file.read_text())
    state['stateful_callbacks']['GuardCallback'] = sample
    file.write_text(json.dumps(state))

    class Reading(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            states.append(json.loads(json.dumps(callback.state())))

    states, callback = [], GuardCallback.from_state(sample)
    train(texts(), callbacks=[callback, Reading()], resume=str(file.parent))
    assert states[0] == sample


class Jump(transformers.TrainerCallback):
    """One update has a ruinous learning rate."""

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step == 30 else ():
            group['lr'] = math.inf


def test_a_run_that_diverges_is_rewound(tmp_path):
    job = Job(tmp_path)
    batches = [dict(rows=rows, labels=labels) for rows, labels in job.batches()] * 6
    callbacks = [Jump(), GuardCallback(divergence=True)]
    model = driver.Model(job.net())
    trainer = driver.build(tmp_path, model, batches, callbacks, gradient_accumulation_steps=1)
    trainer.train()
    assert [event['action'] for event in events(trainer, 'divergence')] == ['rewind', 'summary']
    assert all(one.isfinite().all() for one in model.parameters())


def test_a_leak_in_a_subclass_is_named(tmp_path):
    class Leaking(driver.Trainer):
        def compute_loss(self, *args, **kwargs):
            self.kept.append(torch.ones(2**18, device=self.args.device))
            return super().compute_loss(*args, **kwargs)

    job = Job(tmp_path)
    trainer = driver.trainer_for(job, job.net(), kind=Leaking, num_train_epochs=15)
    trainer.kept = []
    trainer.train()
    assert events(trainer, 'leak')[0]['holder'] == 'trainer.kept'


def test_a_subclass_counts_a_retried_batch_once_and_a_skipped_one_never(tmp_path):
    class Counting(driver.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            self.metrics['losses'].append(loss.item())
            self.log(dict(loss=loss.item()), prefix='own_')
            self.batches_seen = getattr(self, 'batches_seen', 0) + 1
            return loss

        def log(self, logs, start_time=None, prefix=''):
            super().log({prefix + name: value for name, value in logs.items()}, start_time)

    job = Job(tmp_path, nan=(0, 4), phase='backward', at=(3,), change=fail_allocation)
    trainer = driver.trainer_for(job, job.net(), kind=Counting)
    trainer.metrics = dict(losses=[])
    trainer.train()
    assert job.fired and trainer.batches_seen == len(trainer.metrics['losses']) == 5
    own = [entry['own_loss'] for entry in trainer.state.log_history if 'own_loss' in entry]
    assert own == trainer.metrics['losses']


def test_a_subclass_that_keeps_its_own_batches_gets_past_a_bad_one(tmp_path):
    class Buffered(driver.Trainer):
        def training_step(self, model, inputs, *args):
            loss = super().training_step(model, self.train_dataset[self.position], *args)
            self.position += 1
            return loss

    job = Job(tmp_path, nan=(2,))
    trainer = driver.trainer_for(job, job.net(), kind=Buffered)
    trainer.position = 0
    trainer.train()
    assert trainer.position == 7 and logged(trainer, 'skipped_batches')[-1] == 2


def test_weights_that_a_step_moves_for_a_second_pass_are_put_back(tmp_path):
    class Adversarial(driver.Trainer):
        def training_step(self, model, inputs, *args):
            loss, weight = super().training_step(model, inputs, *args), model.net.head.weight
            before = weight.data.clone()
            weight.data.add_(weight.grad.sign(), alpha=0.1)
            if inputs['index'] == 5 and failures and failures.pop():
                fail_allocation()
            super().training_step(model, inputs, *args)
            weight.data = before
            return loss

    def weights(**settings):
        job = Job(tmp_path, **settings)
        driver.trainer_for(job, net := job.net(), kind=Adversarial).train()
        return net.state_dict()

    failures = [True]
    assert_same(weights(), weights(is_guarded=False))
    assert not failures


def test_a_healthy_step_copies_none_of_a_subclasss_data_and_keeps_no_batch(tmp_path):
    class Watching(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            alive = sum(type(one) is TrainingStep for one in gc.get_objects())
            seen.append((meter.peak, alive))
            meter.peak = 0

    job, seen = Job(tmp_path), []
    trainer = driver.trainer_for(job, job.net(), gradient_accumulation_steps=1)
    trainer.teacher_logits = {index: torch.ones(2**10) for index in range(300)}
    trainer.add_callback(Watching)
    gc.disable()
    try:
        with TensorMeter() as meter:
            trainer.train()
    finally:
        gc.enable()
    assert seen[-1][0] < 2**17 and seen[-1][1] <= 1


def test_the_trainers_own_search_for_a_batch_size_comes_after_the_rescues(tmp_path):
    def at_most_two(module, args, output):
        if len(output) > 2:
            fail_allocation()

    class Searching(driver.Trainer):
        get_train_dataloader = transformers.Trainer.get_train_dataloader
        training_step = transformers.Trainer.training_step

    job = Job(tmp_path, options=dict(exact_only=True))
    net, settings = job.net(), dict(auto_find_batch_size=True, per_device_train_batch_size=3)
    net.head.register_forward_hook(at_most_two)
    trainer = driver.trainer_for(job, net, kind=Searching, **settings)
    trainer.train_dataset = [dict(rows=torch.randn(8), labels=0) for _ in range(6)]
    trainer.train()
    assert trainer.state.train_batch_size == 2 and trainer.state.global_step == 2


def test_a_step_that_runs_backward_itself_is_guarded_too(tmp_path):
    class OwnBackward(driver.Trainer):
        def training_step(self, model, inputs, *_):
            if inputs['index'] in self.omit:
                return torch.zeros((), device=self.args.device)
            inputs = self._prepare_inputs(inputs)
            loss = model(inputs['rows'], inputs['labels'])['loss']
            loss.backward()
            return loss.detach()

    def weights(**settings):
        job = Job(tmp_path, **settings)
        driver.trainer_for(job, net := job.net(), kind=OwnBackward).train()
        return net.state_dict()

    assert_same(weights(nan=(3,)), weights(is_guarded=False, omit=(3,)))


def test_nothing_stays_wrapped_after_training_or_an_error(tmp_path, capsys):
    job = Job(tmp_path, nan=range(7), options=dict(max_consecutive=3))
    trainer = driver.trainer_for(job, job.net())
    with pytest.raises(TrainingStopped, match='3 batches in a row'):
        trainer.train()
    assert not {'training_step', 'log'} & vars(trainer).keys()
    assert main(['report', str(tmp_path)]) == 0
    assert 'of the batch of iteration 1 (1 NaN value' in capsys.readouterr().out

    trainer.train_dataset = [
        dict(one, rows=one['rows'].nan_to_num()) for one in trainer.train_dataset
    ]
    trainer.train()
    assert not {'training_step', 'log'} & vars(trainer).keys()
    assert logged(trainer, 'skipped_batches') == [None] * 4
    assert len(list(tmp_path.glob('*/mmoom'))) == 2, 'each run has its own events'


def test_a_callback_that_was_removed_after_an_error_elsewhere_guards_no_more(tmp_path):
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyError

    job = Job(tmp_path, nan=(5,))
    trainer = driver.trainer_for(job, net := job.net())
    trainer.add_callback(Failing)
    with pytest.raises(KeyError):
        trainer.train()
    for kind in (Failing, GuardCallback):
        trainer.remove_callback(kind)
    trainer.train()
    assert net.head.weight.isnan().all()


def test_what_cannot_be_guarded_is_refused_by_name(tmp_path, monkeypatch):
    def start(change):
        job = Job(tmp_path)
        trainer = driver.trainer_for(job, job.net())
        with monkeypatch.context() as patch, pytest.raises(TrainingStopped) as raised:
            change(trainer, patch)
            trainer.train()
        assert trainer.state.global_step == 0
        return str(raised.value)

    def with_optimizer(kind):
        return lambda trainer, _: setattr(trainer, 'optimizer', kind(trainer.model.parameters()))

    def moved(_, patch):
        patch.delattr(transformers.Trainer, '_get_num_items_in_batch')

    assert 'LBFGS' in start(with_optimizer(torch.optim.LBFGS))
    assert 'AdaLomo' in start(with_optimizer(type('AdaLomo', (torch.optim.SGD,), {})))
    assert f'Transformers {transformers.__version__}' in start(moved)


@pytest.mark.parametrize(('kind', 'name'), [('DEEPSPEED', 'DeepSpeed'), ('FSDP', 'FSDP1')])
def test_an_engine_is_refused_when_the_trainer_is_built(tmp_path, kind, name):
    class WithEngine(driver.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.state.distributed_type = driver.accelerate.DistributedType[kind]
            self.accelerator.state.fsdp_plugin = SimpleNamespace(fsdp_version=1)
            self.is_fsdp_enabled = kind == 'FSDP'

    with pytest.raises(TrainingStopped, match=name):
        driver.trainer_for(job := Job(tmp_path), job.net(), kind=WithEngine)
