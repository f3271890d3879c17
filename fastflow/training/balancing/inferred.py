"""Groups for images that come with none."""

import numpy as np
import torch
from torch import Tensor

from fastflow.common.seeds import seeded

INFERRED = ("inferred A", "inferred B")
COMPONENTS = 16
# Of a component's variance. One that the model's answers explain this well is the class itself.
MOST_EXPLAINED = 0.85


def infer_groups(features: Tensor, log_probs: Tensor) -> np.ndarray:
    """The two sides of the main way in which standardised features differ, other than the answer.

    What a classifier leans on in place of the class is, as a rule, prominent in its features.
    No label is read, so cross-validation can take these groups as given.
    """
    with seeded(0):
        components, *_ = torch.svd_lowrank(features, min(COMPONENTS, *features.shape), niter=4)
    answers = log_probs.clamp(min=-40).double().numpy()
    answers = answers - answers.mean(axis=1, keepdims=True)
    answers = answers - answers.mean(axis=0)
    values = components.double().numpy()  # each of length 1
    explained = np.square(answers @ np.linalg.lstsq(answers, values, rcond=1e-6)[0]).sum(axis=0)
    return _two_means(values[:, np.argmax(explained <= MOST_EXPLAINED)])


def _two_means(values: np.ndarray) -> np.ndarray:
    """Splits them where that leaves the least variance within the sides. The larger side is 0."""
    rising, below = np.sort(values), np.arange(1, len(values) + 1)
    between = np.cumsum(rising - rising.mean()) ** 2 / np.maximum(below * (len(values) - below), 1)
    above = values > rising[between.argmax()]
    return (above ^ (above.mean() > 0.5)).astype(int)
