"""Fine-tune ResNet-18 with Lightning in half the memory, and through a batch with a NaN pixel.

Up to rounding, it ends with the weights of a stock run that has all the memory and never sees that
batch. It needs timm, downloads the model, and takes about a minute on a CPU.
"""

from __future__ import annotations

import tempfile

import lightning
import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mmoom.lightning import GuardCallback
from mmoom.memory.tensor_meter import TensorMeter  # counts bytes, as a GPU's allocator does

NAME, BATCH, SIDE, STEPS = 'hf_hub:timm/resnet18.a1_in1k', 16, 224, 3


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        # BatchNorm's statistics stay frozen, as is usual in fine-tuning. Otherwise the first layers
        # need the whole batch at once, and they alone take more than half of the memory.
        self.net = timm.create_model(NAME, pretrained=True, num_classes=3).eval()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log('loss', loss, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)


def tinted_images() -> list[tuple[Tensor, int]]:
    """Noise, whose class is its brightest channel."""
    tints = torch.eye(3)[:, :, None, None]
    labels = [index % 3 for index in range(STEPS * BATCH)]
    return [(torch.randn(3, SIDE, SIDE) + tints[label], label) for label in labels]


def fit(model: Classifier, samples: list[tuple[Tensor, int]], *callbacks: GuardCallback) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator='cpu',
            max_epochs=1,
            callbacks=list(callbacks),
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        trainer.fit(model, DataLoader(samples, BATCH))
        print(f'Mean loss: {trainer.callback_metrics["loss_epoch"]:.4f}')


@torch.no_grad()
def distance(first: nn.Module, second: nn.Module) -> float:
    weights = (nn.utils.parameters_to_vector(one.parameters()) for one in (first, second))
    return torch.dist(*weights).item()


def main() -> bool:
    samples, reference = tinted_images(), Classifier()
    with TensorMeter() as meter:
        meter.adopt(reference.parameters())
        fit(reference, samples)
    print(f'The stock run needs {meter.peak >> 20} MiB. Now with {meter.peak // 2 >> 20} MiB:')

    spoiled = [(image.clone(), label) for image, label in samples[:BATCH]]
    spoiled[5][0][0, 0, 0] = float('nan')
    samples[BATCH:BATCH] = spoiled
    model = Classifier()
    fit(model, samples, GuardCallback(memory_limit=meter.peak // 2))

    start = Classifier()
    error, moved = distance(model, reference), distance(start, reference)
    print(f"Training moved the weights by {moved:.2g}. The two runs' differ by {error:.2g}.")
    return error < moved / 1000


if __name__ == '__main__':
    raise SystemExit(not main())
