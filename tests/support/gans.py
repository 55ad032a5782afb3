"""A small GAN that trains in each of the ways in which mmagic's do."""

import copy

import torch
import torch.nn.functional as F
from mmengine.logging import MessageHub
from mmengine.model import BaseModel, MMSeparateDistributedDataParallel
from mmengine.optim import OptimWrapperDict, build_optim_wrapper
from mmengine.registry import MODELS, OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from tests.support import devices, faults

SIDES = ('generator', 'discriminator')


def _block(inputs, outputs, norm=lambda conv: conv):
    return nn.Sequential(
        norm(nn.Conv2d(inputs, outputs, 3, padding=1)),
        nn.BatchNorm2d(outputs),
        nn.SiLU(),
        nn.Dropout(0.1),
    )


def bare(module):
    return getattr(module, 'module', module)


@MODELS.register_module(force=True)
class ToyGAN(BaseModel):
    """The generator trains in `every` n-th iteration. Its average starts to move in the fourth."""

    def __init__(self, style='alternating', every=1, width=8, depth=3, has_spare=False):
        super().__init__(dict(type='ImgDataPreprocessor', mean=[128.0] * 3, std=[64.0] * 3))
        blocks = (_block(width if index else 3, width) for index in range(depth))
        self.generator = nn.Sequential(*blocks, nn.Conv2d(width, 3, 1))
        self.discriminator = nn.Sequential(
            _block(3, width, nn.utils.spectral_norm),
            _block(width, width, nn.utils.parametrizations.spectral_norm),
            nn.Conv2d(width, 1, 1),
        )
        if has_spare:
            self.discriminator.register_parameter('unused', nn.Parameter(torch.ones(2)))
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.style, self.every, self.generator_steps = style, every, 0

    def forward(self, inputs, data_samples, mode):
        for sample, image in zip(data_samples, self.generator(inputs)):
            sample.scores = image.mean((1, 2))
        return data_samples

    def train_step(self, data, optim_wrapper):
        self.iteration = MessageHub.get_current_instance().get_info('iter')
        real, logs = self.data_preprocessor(data, True)['inputs'], {}
        getattr(self, self.style)(real, *(optim_wrapper[side] for side in SIDES), logs)
        return logs

    def alternating(self, real, generator, discriminator, logs):
        with discriminator.optim_context(self.discriminator):
            with torch.no_grad():
                fake = self._fake(real)
            loss = self._score(fake, 1) + self._score(real, -1)
            if self.style == 'penalty':
                image = real.clone().requires_grad_()
                score = self.discriminator(image).sum()
                loss = loss + torch.autograd.grad(score, image, create_graph=True)[0].pow(2).mean()
            discriminator.update_params(self._parsed(logs, loss_d=loss))
        if self._is_generators_turn():
            self.discriminator.requires_grad_(False)
            for _ in range(2):
                with generator.optim_context(self.generator):
                    generator.update_params(self._fooling(self._fake(real), real, logs))
            self.discriminator.requires_grad_(True)
            self._follow()

    penalty = alternating

    def one_graph(self, real, generator, discriminator, logs):
        with discriminator.optim_context(self.discriminator):
            fake = self._fake(real)
            self.discriminator.requires_grad_(True)
            loss = self._score(fake.detach(), 1) + self._score(real, -1)
            discriminator.update_params(self._parsed(logs, loss_d=loss))
        if self._is_generators_turn():
            self.discriminator.requires_grad_(False)
            with generator.optim_context(self.generator):
                generator.update_params(self._fooling(fake, real, logs))

    def two_backwards(self, real, generator, discriminator, logs):
        self._follow()
        fake = self._fake(real)
        if self._is_generators_turn():
            self.discriminator.requires_grad_(False)
            generator.update_params(self._fooling(fake, real, logs))
        self.discriminator.requires_grad_(True)
        for images, sign in ((real, -1), (fake.detach(), 1)):
            discriminator.backward(self._parsed(logs, loss_d=self._score(images, sign)))
        if discriminator.should_update():
            discriminator.step()
            discriminator.zero_grad()

    def by_hand(self, real, generator, discriminator, logs):
        for parameter in self.discriminator.parameters():
            parameter.data.mul_(0.99)
        if self.iteration == 0:
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(generator.optimizer, 0.9)
        fake = self._fake(real)
        discriminator.zero_grad()
        self._parsed(logs, loss_d=self._score(fake.detach(), 1) + self._score(real, -1)).backward()
        discriminator.optimizer.step()
        generator.zero_grad()
        self._fooling(fake, real, logs).backward()
        generator.step()
        self.schedule.step()

    def _is_generators_turn(self):
        return (self.iteration + 1) % self.every == 0

    def _fake(self, real):
        return self.generator(real + torch.randn_like(real))

    def _score(self, images, sign):
        return F.softplus(sign * self.discriminator(images).float()).mean()

    def _fooling(self, fake, real, logs):
        self.generator_steps += 1
        return self._parsed(logs, loss_g=self._score(fake, -1), loss_l1=F.l1_loss(fake, real))

    def _parsed(self, logs, **losses):
        loss, terms = self.parse_losses(losses)
        logs.update({name: value.detach() for name, value in terms.items() if name != 'loss'})
        return loss

    def _follow(self):
        pairs = zip(self.average.parameters(), self.generator.parameters())
        for mean, parameter in pairs if self.iteration >= 3 else ():
            mean.data.lerp_(parameter.data, 0.1)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class EachSide:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        self._settings = dict(optim_wrapper_cfg, paramwise_cfg=paramwise_cfg)

    def __call__(self, model):
        parts = {side: getattr(bare(model), side) for side in SIDES}
        return OptimWrapperDict(
            **{side: build_optim_wrapper(one, self._settings) for side, one in parts.items()}
        )


def gan(style='alternating', **arguments):
    return dict(type='ToyGAN', style=style, **arguments)


def optim(**arguments):
    """For `runs.build`."""
    adam = dict(type='Adam', lr=2e-3, betas=(0.5, 0.99))
    return {
        'constructor': 'EachSide',
        'optimizer': adam,
        'clip_grad': dict(max_norm=1),
        **arguments,
    }


def wrapped_separately(module, **options):
    if devices.name() != 'cpu':
        options['device_ids'] = [torch.cuda.current_device()]
    return MMSeparateDistributedDataParallel(module, bucket_cap_mb=0.002, **options)


class WhileTraining(faults.Inject):
    """Not in the generator's passes through a frozen discriminator."""

    def _on_output(self, module, args, output):
        is_training = next(module.parameters()).requires_grad
        return super()._on_output(module, args, output) if is_training else None


class Omit(faults.AroundStep):
    """The reference for a skip: these iterations (from 0) never reach the model."""

    def __init__(self, iterations):
        super().__init__()
        self.iterations = set(iterations)

    def around(self, runner, step, data, optim_wrapper):
        return {} if runner.iter in self.iterations else step(data, optim_wrapper=optim_wrapper)


def state_of(run):
    """All that a later step depends on, as tensors."""
    state = dict(run.weights, generator_steps=getattr(run.model, 'generator_steps', 0))
    for name, parameter in run.model.named_parameters():
        state[f'{name} trains'] = parameter.requires_grad
    for side, wrapper in run.runner.optim_wrapper.items():
        stored = wrapper.state_dict()
        state[f'{side} count'] = wrapper.inner_count
        for index, values in {**stored['state'], 'scaler': stored.get('loss_scaler', {})}.items():
            state.update({f'{side} {index} {name}': value for name, value in values.items()})
    return {name: torch.as_tensor(value) for name, value in state.items()}
