"""A small classifier that needs only torch and mmengine."""

import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn, stack


def _block(inputs, outputs, dropout):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 1),
        nn.SiLU(),
        nn.Dropout(dropout),
    )


@MODELS.register_module(force=True)
class Toy(BaseModel):
    def __init__(self, dropout=0.1, frozen_norm=False, reduction='mean', depth=4):
        super().__init__(dict(type='ImgDataPreprocessor', mean=[128.0] * 3, std=[64.0] * 3))
        self.backbone = nn.Sequential(*(_block(8 if i else 3, 8, dropout) for i in range(depth)))
        self.head = nn.Linear(8, 3)
        self.criterion = nn.CrossEntropyLoss(reduction=reduction)
        self.frozen_norm = frozen_norm

    def train(self, mode=True):
        super().train(mode)
        for module in self.modules():
            if self.frozen_norm and isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, inputs, data_samples, mode):
        logits = self.head(F.adaptive_avg_pool2d(self.backbone(inputs), 1).flatten(1))
        if mode == 'loss':
            labels = stack([sample.gt_instances.labels[0] for sample in data_samples])
            return dict(loss_cls=self.criterion(logits, labels))
        for sample, scores in zip(data_samples, logits):
            sample.scores = scores
        return data_samples
