"""mmagic's own GANs, from its configs."""

from typing import NamedTuple
from unittest import mock

import torch
from mmengine import Config

from tests.support import runs, zoo


class Gan(NamedTuple):
    """`sides`: of an input, narrowed and as shipped. `late`: its backward follows an update."""

    config: str
    narrowing: dict
    sides: tuple
    late: str


GANS = dict(
    dcgan=Gan(
        'dcgan/dcgan_1xb128-300kiters_celeba-cropped-64.py',
        {
            'generator.base_channels': 32,
            'discriminator.base_channels': 4,
            'discriminator_steps': 2,
            'ema_config': dict(interval=1, momentum=0.1),
        },
        (64, 64),
        'generator.noise2feat',
    ),
    srgan=Gan(
        'srgan_resnet/srgan_x4c64b16_1xb16-1000k_div2k.py',
        {'generator.mid_channels': 4, 'generator.num_blocks': 2, 'discriminator.mid_channels': 2},
        (32, 32),
        'discriminator.conv0_0',
    ),
    pix2pix=Gan(
        'pix2pix/pix2pix_vanilla-unet-bn_1xb1-80kiters_facades.py',
        {'generator.base_channels': 4, 'generator.num_down': 5, 'discriminator.base_channels': 4},
        (32, 256),
        'generators.photo.model',
    ),
)


class Pictures(torch.utils.data.Dataset):
    """As mmagic's PackInputs leaves them. The sample `nan` has one bad pixel."""

    def __init__(self, name, side, nan):
        self.name, self.side, self.nan = name, side, nan

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        from mmagic.structures import DataSample

        drawn, side = torch.Generator().manual_seed(index), self.side
        given = torch.rand(3, side, side, generator=drawn) * 255
        side *= 4 if self.name == 'srgan' else 1
        target = torch.rand(3, side, side, generator=drawn) * 255
        target[0, 0, 0] *= torch.nan if index == self.nan else 1
        if self.name == 'pix2pix':
            return dict(inputs=dict(img_mask=given, img_photo=target), data_samples=DataSample())
        inputs = given if self.name == 'srgan' else {}
        return dict(inputs=inputs, data_samples=DataSample(gt_img=target))


def config_of(file):
    """It skips the test if mmagic is missing."""
    config = Config.fromfile(zoo.shipped_config('mmagic', file))
    from mmagic.utils import register_all_modules

    register_all_modules(False)
    return config


def train(name, hooks, *, nan=None, is_narrowed=True, batch=2, **settings):
    gan = GANS[name]
    config = config_of(gan.config)
    config.model.pop('perceptual_loss', None)  # it downloads VGG
    if is_narrowed:
        config.merge_from_dict({f'model.{key}': value for key, value in gan.narrowing.items()})
    dataset = Pictures(name, gan.sides[not is_narrowed], nan)
    sampler = dict(type='DefaultSampler', shuffle=False)
    settings.update(train_dataloader=dict(batch_size=batch, sampler=sampler, dataset=dataset))
    return train_from(config, hooks, **settings)


def train_from(config, hooks, **settings):
    settings.update(optim_wrapper=config.optim_wrapper, default_scope='mmagic')
    # DCGAN's and Pix2Pix's `init_weights` raise in mmagic 1.2, also without the hooks.
    with mock.patch('mmengine.runner.Runner._init_model_weights'):
        return runs.train(config.model, hooks, **settings)
