"""Save a folder that can be uploaded to the Hugging Face Hub as it is, and load it again."""

import tempfile
from pathlib import Path

from torchvision.models import ResNet18_Weights, resnet18

import fastflow

# Pass weights=weights to resnet18 to download them too.
weights = ResNet18_Weights.DEFAULT
model = fastflow.Model(resnet18(), preprocess=weights)

with tempfile.TemporaryDirectory() as folder:
    model.save(folder)
    print(sorted(path.name for path in Path(folder).iterdir()))
    # After `hf upload owner/name FOLDER`, this is fastflow.load("hf://owner/name").
    print(fastflow.load(folder).classes[:3])
