"""Generated tables of predictions."""

import numpy as np
import pandas as pd


def predictions(rows: int, classes: int = 2, races: int = 3, seed: int = 0) -> pd.DataFrame:
    """A system that is overconfident, and worse for some groups than for others."""
    rng = np.random.default_rng(seed)
    race, truth = rng.integers(races, size=rows), rng.integers(classes, size=rows)
    logits = 2 * (
        rng.normal(size=(rows, classes)) + np.eye(classes)[truth] * (1 + race[:, None] / races)
    )
    probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    names = np.array([f"c{i}" for i in range(classes)])
    table = {"gender": names[truth], "race": np.char.add("r", race.astype(str))}
    table["prediction"] = names[probs.argmax(axis=1)]
    return pd.DataFrame(
        table | {f"p_{name}": own for name, own in zip(names, probs.T, strict=True)}
    )
