"""Put a `Model` where a classifier was: the loop that trains and tests it does not change."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import fastflow

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)

classifier = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model = fastflow.Model(classifier, classes=range(10))  # the one new line

groups = [{"params": classifier.parameters(), "lr": 2e-2}, {"params": model.head.parameters()}]
optimiser = torch.optim.Adam(groups, lr=1e-4)
model.train()
for rows in torch.randperm(1200).split(20):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
    optimiser.step()

model.eval()
compiled = torch.compile(model, fullgraph=True, backend="aot_eager")  # or the default backend
with torch.no_grad():
    accuracy = (compiled(images[-300:]).argmax(dim=1) == labels[-300:]).float().mean().item()
print(f"accuracy {accuracy:.1%}")
