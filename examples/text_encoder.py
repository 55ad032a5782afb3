"""Validation dies at any batch size, because a text encoder encodes all class prompts at once.

The images are not what takes the memory, so it is the encoder's own input that must be split.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

import mmoom
from mmoom.memory.tensor_meter import TensorMeter  # stands in for a small GPU


class TextEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(1000, 64)
        self.mix = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mix(self.embed(tokens)).mean(1)


class OpenVocabularyClassifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.prompts = torch.randint(1000, (classes, 16))
        self.text_encoder = TextEncoder()
        self.image_encoder = nn.Sequential(nn.Conv2d(3, 64, 32), nn.Flatten())

    def forward(self, images: Tensor) -> Tensor:
        return self.image_encoder(images) @ self.text_encoder(self.prompts).T


@torch.no_grad()
def main() -> float:
    torch.manual_seed(0)
    model, images = OpenVocabularyClassifier(classes=1203).eval(), torch.randn(4, 3, 32, 32)
    expected = model(images)

    with TensorMeter(limit=16 * 2**20):
        try:
            model(images[:1])
        except RuntimeError as error:
            print(f'Without mmoom, even one image fails: {error}')

        model.text_encoder.forward = mmoom.split_on_oom(model.text_encoder.forward)
        scores = model(images)

    difference = float((scores - expected).abs().max())
    print(f'With mmoom the scores differ from those with unlimited memory by {difference:.1e}.')
    return difference


if __name__ == '__main__':
    main()
