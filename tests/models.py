"""Small classifiers for the tests."""

from torch import nn

import fastflow
from tests.heads import randomise

PREPROCESS = fastflow.Preprocess(16, mean=[0.5, 0.4, 0.3], std=[0.2, 0.25, 0.3])


class TinyNet(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 12, 3, 2), nn.BatchNorm2d(12), nn.ReLU(inplace=True))
        self.drop = nn.Dropout(0.5)
        self.fc = nn.Linear(12, outputs)

    def forward(self, x):
        return self.fc(self.drop(self.body(x).mean(dim=(2, 3))))


def tiny_model(classes=("blue", "red"), **options):
    return randomise(
        fastflow.Model(TinyNet(len(classes)), classes, preprocess=PREPROCESS, **options)
    )
