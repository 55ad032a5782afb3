"""Both callbacks train outside the checkout, after pip has installed mmoom."""

import pytest

from tests.support.installed import call, install  # noqa: F401 (a fixture)

pytest.importorskip('lightning')
pytest.importorskip('transformers')
pytestmark = [
    pytest.mark.slow,
    pytest.mark.only_on('cpu', reason='other devices put the checkout on the import path'),
]

SCRIPT = """
import sys
import torch
import mmoom

assert not {'transformers', 'lightning', 'pytorch_lightning'} & sys.modules.keys()

from mmengine.registry import HOOKS

for name in ('NaNSkipHook', 'mmoom.GuardHook'):
    assert type(HOOKS.build(dict(type=name))) is getattr(mmoom, name.split('.')[-1])
    assert isinstance(HOOKS.get(name), type)

import lightning
import mmoom.lightning
import mmoom.transformers
import transformers


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, values):
        return dict(loss=(self.weight * values).mean())

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


samples = [dict(values=torch.tensor([value])) for value in (0.25, float('nan'), 0.5)]
first, second = Model(), Model()
lightning.Trainer(accelerator='cpu', max_epochs=1, callbacks=[mmoom.lightning.GuardCallback()]).fit(
    first, torch.utils.data.DataLoader(samples)
)
arguments = transformers.TrainingArguments(
    'out', 1, num_train_epochs=1, use_cpu=True, optim='sgd', learning_rate=1.0,
    lr_scheduler_type='constant', save_strategy='no',
)
callbacks = [mmoom.transformers.GuardCallback()]
transformers.Trainer(second, arguments, train_dataset=samples, callbacks=callbacks).train()
print(first.weight.item(), second.weight.item(), mmoom.__file__)
"""


def test_each_trainer_skips_a_nan_and_writes_events(install, tmp_path):
    *_, first, second, file = call(install.python, '-c', SCRIPT, cwd=tmp_path).split()
    assert first == second == '-0.75' and file.startswith(str(install.site_packages))
    for folder in ('out', 'lightning_logs/version_0'):
        assert any((tmp_path / folder).glob('*/mmoom/events_rank0.jsonl'))
