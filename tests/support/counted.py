"""A classifier whose loss is normalised as a detector's is: by the batch's number of positives."""

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import nn

from tests.support import faults
from tests.support.runs import Call
from tests.support.toy import Toy


class Normalised(nn.Module):
    def forward(self, values, weights, avg_factor=None):
        return (values * weights).sum() / (avg_factor + 1e-9)


class Clamped(nn.Module):
    """It needs its `avg_factor` to be a tensor."""

    def forward(self, values, weights, avg_factor=None):
        return (values * weights).sum() / avg_factor.clamp(min=1)


class Summed(nn.Module):
    """It takes an `avg_factor`, and ignores it."""

    def forward(self, values, weights, avg_factor=None):
        return values.sum()


@MODELS.register_module(force=True)
class Counted(Toy):
    """From the sample `since` on, the loss has the `form`. Before, it has the form `at_first`.

    per_box: sample to the positives for each of its boxes. The others have 1 to 4, so that the
        boxes don't give the count away.
    """

    def __init__(self, form='shared', since=0, at_first='shared', per_box=None):
        super().__init__(dropout=0.0, frozen_norm=True, depth=2)
        self.form, self.since, self.at_first, self.per_box = form, since, at_first, per_box or {}
        kind = Clamped if at_first == 'clamped' else Normalised
        self.criterion, self.penalty = kind(), Summed() if form == 'ignored' else kind()

    def forward(self, inputs, data_samples, mode):
        logits = self.head(F.adaptive_avg_pool2d(self.backbone(inputs), 1).flatten(1)).float()
        labels = torch.stack([sample.gt_instances.labels[0] for sample in data_samples])
        per_box = [self.per_box.get(one.img_id, 1 + one.img_id % 4) for one in data_samples]
        counts = [n * len(one.gt_instances) for n, one in zip(per_box, data_samples)]
        weights, count = logits.new_tensor(counts), sum(counts)
        form = self.form if data_samples[0].img_id >= self.since else self.at_first
        errors, sizes = F.cross_entropy(logits, labels, reduction='none'), logits.square().sum(1)
        if form == 'uncounted':
            weights, count = 1 / len(inputs), 1
        elif self.at_first == 'clamped':
            count = weights.sum()
        other = logits.new_tensor(len(inputs)) if form == 'two counts' else count
        losses = dict(loss_cls=self.criterion(errors, weights, avg_factor=count))
        losses['loss_size'] = [
            self.penalty(sizes * k, weights, avg_factor=other) if count else 0 * sizes.sum()
            for k in (0.1, 0.2)
        ]
        if form == 'a mean too':
            losses['loss_mean'] = sizes.mean()
        elif form == 'only a gradient':
            losses['loss_zero'] = (sizes - sizes.detach()).mean()
        elif form == 'a constant too':
            losses['loss_constant'] = sizes.new_ones(())
        elif form == 'changed in place':
            losses['loss_cls'] *= 3
        return losses


@MODELS.register_module(force=True)
class ZeroesFirst(Counted):
    """The last step's gradients stay until this one's forward has run."""

    def __init__(self, through, set_to_none):
        super().__init__()
        self.through, self.set_to_none = through, set_to_none

    def train_step(self, data, optim_wrapper):
        loss, logs = self.parse_losses(self(**self.data_preprocessor(data, True), mode='loss'))
        owners = dict(wrapper=optim_wrapper, optimizer=optim_wrapper.optimizer, model=self)
        if self.through in owners:
            owners[self.through].zero_grad(set_to_none=self.set_to_none)
        for parameter in self.parameters() if self.through == 'hand' else ():
            parameter.grad = None
        optim_wrapper.backward(loss)
        optim_wrapper.step()
        return logs


class Forwards(Call):
    """How many samples go through the backbone in each iteration."""

    def __init__(self):
        self.counts = []

        def count(_, args):
            self.counts[-1] += len(args[0])

        super().__init__(
            before_train=lambda r: faults.inner(r).backbone.register_forward_pre_hook(count),
            before_train_iter=lambda _: self.counts.append(0),
        )
