"""mmagic's own validation loop, transforms and progressive growing."""

import pytest
from PIL import Image

from tests.support import mmagic_gans
from tests.support.gans import state_of
from tests.support.runs import assert_same

pytestmark = pytest.mark.toolbox

GUARD = dict(type='GuardHook')


@pytest.fixture
def images(tmp_path):
    for name, side in (('small', 32), ('large', 128)):
        (tmp_path / name).mkdir()
        for index in range(4):
            Image.new('RGB', (side, side), (50 * index, 9, 99)).save(
                tmp_path / name / f'{index}.png'
            )
    return tmp_path


def saving(interval):
    return dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=interval))


def test_a_run_with_a_list_of_validation_loaders_trains_and_resumes_exactly(images):
    def train(name, hooks, **settings):
        loading = [dict(type='LoadImageFromFile', key=key) for key in ('img', 'gt')]
        pairs = dict(type='BasicImageDataset', data_root=str(images), indices=1)
        pairs.update(data_prefix=dict(img='small', gt='large'))
        pairs.update(pipeline=[*loading, dict(type='PackInputs')])
        loader = dict(dataset=pairs, sampler=dict(type='DefaultSampler', shuffle=False))
        metrics = [dict(type='Evaluator', metrics=[dict(type='MAE', prefix=one)]) for one in 'ab']
        settings.update(val_dataloader=[loader, loader], val_evaluator=metrics, val_interval=2)
        settings.update(val_cfg=dict(type='MultiValLoop'), log_processor=dict(by_epoch=False))
        return mmagic_gans.train('srgan', hooks, work_dir=images / name, iters=4, **settings)

    whole = train('whole', [GUARD], default_hooks=saving(3))
    resumed = train('resumed', [GUARD], resume=True, load_from=str(images / 'whole/iter_3.pth'))
    assert resumed.events('resume', 'exact') and 'could not' not in whole.log + resumed.log
    assert_same(state_of(whole), state_of(train('stock', [])))
    assert_same(state_of(resumed), state_of(whole))


def grow(images, name, hooks, **settings):
    """Its hook makes a loader for each scale: with batches of 4 at first, and then of 3."""
    config = mmagic_gans.config_of('pggan/pggan_8xb4-12Mimgs_celeba-cropped-128x128.py')
    narrow = dict(base_channels=32, max_channels=4)
    config.model.noise_size, config.model.nkimgs_per_scale = 4, {'4': 0.005, '8': 1}
    config.model.generator.update(narrow, out_scale=8)
    config.model.discriminator.update(narrow, in_scale=8)
    loader = config.train_dataloader
    loader.update(batch_size=2, num_workers=0, sampler=dict(type='InfiniteSampler', shuffle=False))
    loader.dataset.data_roots = {'16': str(images / 'small')}
    loader.dataset.gpu_samples_per_scale = {'4': 4, '8': 3}
    loader.dataset.pipeline[1].scale = (8, 8)
    hooks = [dict(type='PGGANFetchDataHook'), *hooks]
    settings.update(work_dir=images / name, iters=6, train_dataloader=loader)
    return mmagic_gans.train_from(config, hooks, **settings)


def test_a_resumed_run_gets_the_loader_of_its_scale(images):
    grow(images, 'whole', [GUARD], default_hooks=saving(4))
    resumed = grow(
        images, 'again', [GUARD], resume=True, load_from=str(images / 'whole/iter_4.pth')
    )
    assert resumed.runner.train_dataloader.batch_size == 3
    assert 'a hook had replaced the training loader' in resumed.log


def test_a_loader_that_a_hook_has_made_leaves_out_a_bad_file(images):
    for index in range(4, 12):
        Image.new('RGB', (8, 8)).save(images / 'small' / f'{index}.png')
    first = grow(images, 'healthy', []).runner.train_dataloader.dataset
    (bad := type(images)(first.data_list[3])).write_bytes(b'cut')
    run = grow(images, 'damaged', [dict(type='NaNSkipHook')])
    assert run.runner.iter == 6 and run.events('data') and str(bad) in run.log
