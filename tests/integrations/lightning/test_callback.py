"""GuardCallback in Lightning's Trainer, beyond tests/integrations/test_contract.py."""

import copy
import csv
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mmoom import TrainingStopped
from mmoom.events.file import read_events
from mmoom.rollback.objects import reachable
from tests.support import amp, devices
from tests.support.faults import fail_allocation
from tests.support.integrations.job import SIZE, Job, optimizer_for
from tests.support.runs import assert_same

lightning = pytest.importorskip('lightning')

import torchmetrics  # noqa: E402
from lightning.pytorch import callbacks, loggers, plugins, strategies  # noqa: E402

from mmoom.lightning import GuardCallback  # noqa: E402
from tests.support.integrations import lightning_trainer as driver  # noqa: E402

FAULTS = dict(nan=(1, 4, 5), phase='backward', at=(2,), change=fail_allocation)
REFERENCE = dict(is_guarded=False, omit=FAULTS['nan'])


@pytest.fixture
def fit(tmp_path):
    def run(kind=driver.Module, job=(), callbacks=(), **arguments):
        job = Job(tmp_path, **dict(job))
        trainer = driver.fit(job, kind(job.net()), callbacks, **arguments)
        assert job.fired == len(job.at)
        return trainer

    return run


def assert_same_run(trainer, reference, atol=0.0):
    assert_same(trainer.model.state_dict(), reference.model.state_dict(), atol)
    assert trainer.global_step == reference.global_step
    torch.testing.assert_close(
        trainer.callback_metrics, reference.callback_metrics, rtol=0, atol=atol
    )


def events(folder, kind):
    files = Path(folder).glob('**/events_rank0.jsonl')
    return [event for file in files for event in read_events(file) if event['kind'] == kind]


class Logging(driver.Module):
    """It has no BatchNorm or dropout in use, so a split batch gives the same values."""

    def __init__(self, net):
        super().__init__(net.eval())
        self.accuracy = torchmetrics.Accuracy('multiclass', num_classes=3)
        self.outputs, self.inside = [], []

    def training_step(self, batch, index):
        rows, labels = batch
        logits = self.net.head(self.net.blocks(self.net.stem(rows)))
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits.argmax(1), labels)
        self.log_dict(dict(loss=loss, accuracy=self.accuracy), on_step=True, on_epoch=True)
        self.log('rows', float(len(rows)), reduce_fx='sum', on_epoch=True)
        self.largest = rows.max().item()
        self.log('largest', self.largest, reduce_fx='max', on_epoch=True)
        self.log('mean', rows.mean(), on_epoch=True, batch_size=len(rows))
        self.log('loss_sum', loss * len(rows), reduce_fx='sum', on_epoch=True)
        self.inside.append(logits.detach())
        return dict(loss=loss, logits=logits.detach(), total=len(rows))

    def on_before_backward(self, loss):
        assert self.trainer.callback_metrics['largest_step'] == self.largest

    def on_train_batch_end(self, outputs, batch, index):
        if outputs or any(isinstance(one, GuardCallback) for one in self.trainer.callbacks):
            assert outputs['total'] == SIZE
            self.outputs.append(torch.cat([outputs['loss'][None], outputs['logits'].flatten()]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def assert_same_outputs(trainer, reference, atol=0.0):
    for name in ('outputs', 'inside'):
        both = (dict(all=torch.cat(getattr(one.model, name))) for one in (trainer, reference))
        assert_same(*both, atol)


def test_logs_metrics_and_outputs_count_a_retried_batch_once_and_a_skipped_one_never(fit):
    trainer, reference = fit(Logging, FAULTS), fit(Logging, REFERENCE)
    assert_same_run(trainer, reference)
    assert_same_outputs(trainer, reference)
    assert trainer.callback_metrics['rows_epoch'] == 4 * SIZE


def test_a_split_batch_is_logged_as_one(fit, tmp_path):
    class Limited(Logging):
        def training_step(self, batch, index):
            if torch.is_grad_enabled() and len(batch[0]) > 2:
                fail_allocation()
            return super().training_step(batch, index)

    trainer, stock = fit(Limited), fit(Logging, dict(is_guarded=False))
    assert_same_run(trainer, stock, atol=1e-6)
    assert_same_outputs(trainer, stock, atol=1e-6)
    assert events(tmp_path, 'oom')[-1]['split_batches'] == 7


def test_a_summed_loss_and_its_terms_are_summed_after_a_split(fit):
    class Summing(Logging):
        def training_step(self, batch, index):
            if torch.is_grad_enabled() and len(batch[0]) > 2 and is_limited:
                fail_allocation()
            logits = self.net.head(self.net.stem(batch[0]))
            first, second = (
                F.cross_entropy(logits, batch[1], reduction='sum'),
                logits.square().sum(),
            )
            total = first + second / 100
            self.log_dict(dict(nll=total, class_loss=first, size_loss=second / 100), on_epoch=True)
            self.log('per_sample', total / len(logits), on_epoch=True)
            return total

        on_before_backward = on_train_batch_end = lambda *_: None

    is_limited = False
    stock, is_limited = fit(Summing, dict(is_guarded=False)), True
    assert_same_run(fit(Summing), stock, atol=1e-5)


def test_a_metric_and_a_list_that_change_only_in_late_steps_are_rolled_back(fit):
    class Late(driver.Module):
        def __init__(self, net):
            super().__init__(net)
            self.rows, self.indices = torchmetrics.SumMetric(), []

        def training_step(self, batch, index):
            if index > 3:
                self.rows.update(len(batch[0]))
                self.indices.append(index)
            return super().training_step(batch, index)

    module = fit(Late, dict(nan=(4,), at=(5,), change=fail_allocation)).model
    assert module.indices == [5, 6] and module.rows.compute() == 2 * SIZE


def test_a_skipped_step_gives_the_logger_no_earlier_loss(fit, tmp_path):
    logger = loggers.CSVLogger(tmp_path)
    fit(Logging, dict(nan=(3,)), logger=logger, log_every_n_steps=1, accumulate_grad_batches=1)
    with open(f'{logger.log_dir}/metrics.csv') as file:
        steps = [int(row['step']) for row in csv.DictReader(file) if row['loss_step']]
    assert steps == [0, 1, 2, 4, 5, 6]


def test_a_hook_that_needs_a_skipped_batchs_outputs_leaves_no_trace(fit):
    class Keeping(callbacks.Callback):
        def on_train_start(self, trainer, module):
            self.indices, self.outputs = [], []

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            self.indices.append(index)
            self.outputs.append(outputs)

    class Averaging(driver.Module):
        count = total = 0

        def on_train_batch_end(self, outputs, batch, index):
            self.count += 1
            self.total += outputs['loss'].item()

    seen, keeping = [], Keeping()
    seeing = callbacks.LambdaCallback(on_train_batch_end=lambda *args: seen.append(args[-1]))
    module = fit(Averaging, dict(nan=(0, 3)), [keeping, seeing]).model
    assert keeping.indices == [1, 2, 4, 5, 6] and seen == list(range(7))
    assert (module.count, module.total) == (5, sum(one['loss'].item() for one in keeping.outputs))


def test_a_schedule_waits_for_a_loss_that_a_skip_has_left_unlogged(fit):
    class Plateau(driver.Module):
        monitor = 'loss'

        def training_step(self, batch, index):
            self.log('loss', loss := super().training_step(batch, index))
            return loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [dict(scheduler=scheduler, interval='step', monitor=self.monitor)]

    trainer = fit(Plateau, dict(nan=(0,)), accumulate_grad_batches=1)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 6
    Plateau.monitor = 'misspelt'
    with pytest.raises(Exception, match='misspelt which is not available'):
        fit(Plateau, dict(nan=(0,)), accumulate_grad_batches=1)


def test_pruning_that_begins_late_is_rolled_back_whole(tmp_path):
    def run(job):
        pruning = callbacks.ModelPruning('l1_unstructured', amount=0.2)
        return driver.fit(job, driver.Module(job.net()), [pruning], max_epochs=2)

    job = Job(tmp_path, at=(3,), change=fail_allocation, options=dict(exact_only=True))
    assert_same_run(run(job), run(Job(tmp_path, is_guarded=False)))
    assert job.fired == 2 and not events(tmp_path, 'rollback')


def test_it_can_be_pickled_in_a_run_and_leaves_a_tuners_probes_alone(fit):
    class Probing(driver.Module):
        def on_train_batch_end(self, outputs, batch, index):
            for callback in map(copy.copy, self.trainer.callbacks[1:]):
                del callback.log, callback.log_dict  # the module's, which Lightning has put there
                pickle.dumps(callback)
            if index == 2:  # as Lightning's tuners do
                self.trainer.callbacks.clear()

    assert fit(Probing, dict(nan=(5,))).model.net.head.weight.isnan().all()


def test_hooks_keep_their_order_and_a_callbacks_state_is_rolled_back(fit):
    class Teacher(callbacks.Callback):
        """As in BYOL, it follows the weights between forward and backward."""

        def on_train_start(self, trainer, module):
            self.average, self.calls = torch.zeros_like(module.net.head.weight), 0
            module.teacher = lambda: self.average.sum()

        @torch.no_grad()
        def on_before_zero_grad(self, trainer, module, optimizer):
            self.average.lerp_(module.net.head.weight, 0.5)
            self.calls += 1

    class Student(driver.Module):
        def training_step(self, batch, index):
            if index == 4:  # the last update's gradients are still there
                self.log('norm', self.net.head.weight.grad.norm())
            return super().training_step(batch, index) * (1 + self.teacher().item())

        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad(set_to_none=False)

    teacher, faults = Teacher(), dict(FAULTS, nan=(), at=(0, 2))
    assert_same_run(
        fit(Student, faults, [teacher]), fit(Student, dict(is_guarded=False), [Teacher()])
    )
    assert teacher.calls == 4


def test_a_step_may_return_none(fit):
    class Choosy(driver.Module):
        def training_step(self, batch, index):
            return None if index in (2, 4) else super().training_step(batch, index)

    assert_same_run(fit(Choosy, dict(nan=(5,))), fit(Choosy, dict(is_guarded=False, omit=(5,))))


def test_bf16_and_weight_averaging_change_nothing(fit):
    def run(job):
        averaging = callbacks.StochasticWeightAveraging(0.01, 1, annealing_epochs=1)
        return fit(job=job, callbacks=[averaging], precision='bf16-mixed', max_epochs=2)

    assert_same_run(run({}), run(dict(is_guarded=False)))


def in_fp16(scale):
    scaler = amp.grad_scaler(init_scale=scale)
    return dict(plugins=plugins.MixedPrecision('16-mixed', devices.device().type, scaler))


def test_in_fp16_the_scaler_drops_the_same_updates(fit, tmp_path):
    def run(**job):
        return fit(job=job, max_epochs=3, **in_fp16(2.0**20))

    trainer, stock = run(), run(is_guarded=False)
    assert_same_run(trainer, stock)
    scale = trainer.precision_plugin.scaler.get_scale()
    assert 2**10 < scale == stock.precision_plugin.scaler.get_scale() < 2**20
    assert events(tmp_path, 'non_finite')[0]['scale'] == 2**19


def test_in_fp16_a_skip_keeps_the_rest_of_its_window(fit):
    class Reference(driver.Module):
        def optimizer_step(self, epoch, index, optimizer, closure):
            closure()
            if self.net.head.weight.grad is not None:
                optimizer.step(lambda: torch.zeros(()))

    bad = (0, 1, 3)
    trainer = fit(job=dict(nan=bad), **in_fp16(2.0**8))
    assert_same_run(trainer, fit(Reference, dict(is_guarded=False, omit=bad), **in_fp16(2.0**8)))


def test_its_counters_reach_the_logger_and_the_checkpoint(tmp_path):
    def run(epochs, checkpoint=None):
        job, logger = Job(tmp_path, nan=(3,)), loggers.CSVLogger(tmp_path)
        trainer = driver.build(tmp_path, [GuardCallback()], logger=logger, max_epochs=epochs)
        trainer.fit(driver.Module(job.net()), driver.loader_of(job.batches()), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / 'last.ckpt')
        with open(f'{logger.log_dir}/metrics.csv') as file:
            counts = [row['mmoom/skipped_batches'] for row in csv.DictReader(file)]
        return counts, events(logger.log_dir, 'non_finite')[0]['iter']

    assert run(1) == (['1'], 4)
    assert torch.load(tmp_path / 'last.ckpt', weights_only=True)['callbacks']['GuardCallback']
    assert run(2, tmp_path / 'last.ckpt') == (['2'], 11)


def test_a_run_that_diverges_is_rewound(fit, tmp_path):
    class Jump(driver.Module):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]['lr'] = math.inf if self.global_step == 30 else 0.01

    job = dict(options=dict(divergence=True))
    trainer = fit(Jump, job, max_epochs=6, accumulate_grad_batches=1)
    assert [event['action'] for event in events(tmp_path, 'divergence')] == ['rewind', 'summary']
    assert all(one.isfinite().all() for one in trainer.model.parameters())


def test_a_hard_batch_is_tried_and_then_trains_as_in_the_stock_run(fit, caplog):
    class Hard(driver.Module):
        def training_step(self, batch, index):
            is_hard = (self.current_epoch, index) == (4, 2)
            return super().training_step(batch, index) * (1e4 if is_hard else 1)

        def on_before_optimizer_step(self, optimizer):
            self.log('updates', 1.0, reduce_fx='sum', on_epoch=True)

    caplog.set_level('INFO', 'mmoom')
    trainer = fit(Hard, dict(options=dict(divergence=True)), max_epochs=5)
    assert_same_run(trainer, fit(Hard, dict(is_guarded=False), max_epochs=5))
    assert 'showed no harm' in caplog.text


def test_outputs_that_pile_up_are_named(fit, tmp_path):
    class Leaking(driver.Module):
        def on_train_batch_end(self, *_):
            vars(self).setdefault('kept', []).append(torch.ones(2**18, device=self.device))

    fit(Leaking, max_epochs=15)
    assert events(tmp_path, 'leak')[0]['holder'] == 'model.kept'


def test_it_follows_an_optimizer_that_is_replaced(fit):
    class Replacing(driver.Module):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    trainer = fit(Replacing, dict(nan=(3,)), max_epochs=2)
    assert_same_run(trainer, fit(Replacing, dict(is_guarded=False, omit=(3,)), max_epochs=2))
    assert trainer.callbacks[1].state_dict()['skips']['total'] == 2


def test_no_step_copies_the_trainer_that_a_module_refers_to():
    class Own(lightning.Trainer):
        pass

    assert reachable([trainer := Own(accelerator='cpu', logger=False)]) == [trainer]


def test_the_other_package_of_lightning_takes_it_too(tmp_path, monkeypatch):
    other = pytest.importorskip('pytorch_lightning')

    class Module(other.LightningModule):
        def training_step(self, batch):
            return self.net(*batch)

        def configure_optimizers(self):
            return optimizer_for(self.parameters())

    monkeypatch.setattr(lightning, 'Trainer', other.Trainer)
    job, module, trainer = (
        Job(tmp_path, nan=(3,)),
        Module(),
        driver.build(tmp_path, [GuardCallback()]),
    )
    module.net = job.net()
    trainer.fit(module, driver.loader_of(job.batches()))
    assert module.net.head.weight.isfinite().all() and trainer.global_step == 4
    assert 'run' not in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


class Manual(driver.Module):
    automatic_optimization = False


class OwnIterator(driver.Module):
    def training_step(self, dataloader_iter):
        raise NotImplementedError


class LineSearch(driver.Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class TwoPasses(driver.Module):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.step(lambda: (closure(), closure())[0])


@pytest.mark.parametrize(
    ('kind', 'words'),
    [
        (Manual, 'Manual, which uses manual optimization'),
        (OwnIterator, 'dataloader_iter'),
        (LineSearch, 'LBFGS'),
        (TwoPasses, 'runs a batch more than once'),
    ],
)
def test_a_module_that_cannot_be_guarded_is_refused_by_name(fit, kind, words):
    with pytest.raises(TrainingStopped, match=words):
        fit(kind, accumulate_grad_batches=1, gradient_clip_val=None)


@pytest.mark.parametrize('name', ['FSDPStrategy', 'DeepSpeedStrategy'])
def test_an_engine_is_refused_by_name(tmp_path, name):
    trainer = driver.build(tmp_path, [])
    trainer._accelerator_connector.strategy = object.__new__(getattr(strategies, name))
    with pytest.raises(TrainingStopped, match=name):
        GuardCallback().setup(trainer, driver.Module(None), 'fit')


def test_a_version_whose_private_names_have_moved_is_named(fit, monkeypatch):
    monkeypatch.delattr('lightning.pytorch.loops._AutomaticOptimization._make_closure')
    with pytest.raises(TrainingStopped, match=f'Lightning {lightning.__version__}.*_make_closure'):
        fit()
