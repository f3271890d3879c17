"""The paper's three tasks, each as three tables with a column `file`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

SPLITS = ("train", "val", "test")
GENDER = {"gender": ["Female", "Male"]}
CELEBA = (
    *("Bags_Under_Eyes", "Bangs", "Black_Hair", "Blond_Hair", "Brown_Hair", "High_Cheekbones"),
    *("Mouth_Slightly_Open", "Chubby", "Eyeglasses", "Gray_Hair", "Narrow_Eyes", "Smiling"),
    "Wearing_Hat",
)


@dataclass(frozen=True)
class Task:
    name: str
    classes: dict[str, list[str]]  # two for each attribute
    groups: tuple[str, ...]
    tables: dict[str, pd.DataFrame]
    epochs: float = 1  # of the base, as a share of the scale's


def fairface(folder: Path) -> Task:
    """From train.csv, val.csv and test.csv, with the columns file, gender and race."""
    found = sorted(folder.rglob("train.csv"))
    if not found:
        raise FileNotFoundError(f"{folder} holds no train.csv")
    root = found[0].parent.resolve()
    tables = {split: pd.read_csv(root / f"{split}.csv") for split in SPLITS}
    tables = {split: t.assign(file=f"{root}/" + t.file) for split, t in tables.items()}
    return Task("fairface", GENDER, ("race", "gender"), tables)


def celeba(folder: Path) -> Task:
    """From img/, list_attr_celeba.txt and identity_CelebA.txt. No person is in two splits."""
    table = pd.read_csv(folder / "list_attr_celeba.txt", sep=r"\s+", skiprows=1).head(14_000)
    table = table[[*CELEBA, "Male"]].replace({-1: "no", 1: "yes"})
    people = pd.read_csv(folder / "identity_CelebA.txt", sep=" ", header=None, index_col=0)[1]
    table["file"] = f"{folder.resolve()}/img/" + table.index
    tables = _split(table, people[table.index].to_numpy())
    return Task("celeba", {name: ["no", "yes"] for name in CELEBA}, ("Male",), tables, 2 / 3)


def eyes(folder: Path) -> Task:
    """From femaleeyes/ and maleeyes/. They name no subjects, so the splits may share people."""
    rows = [
        (str(path), gender)
        for gender in GENDER["gender"]
        for path in sorted((folder.resolve() / f"{gender.lower()}eyes").glob("*.jpg"))
    ]
    table = pd.DataFrame(rows, columns=["file", "gender"])
    table = table[~table.file.map(lambda name: Path(name).read_bytes()).duplicated()]
    return Task("eyes", GENDER, ("gender",), _split(table, np.arange(len(table))), 2 / 3)


def _split(table: pd.DataFrame, subjects: np.ndarray) -> dict[str, pd.DataFrame]:
    """About 65%, 15% and 20% of the subjects."""
    distinct, index = np.unique(subjects, return_inverse=True)
    side = np.random.default_rng(0).choice(SPLITS, len(distinct), p=[0.65, 0.15, 0.2])[index]
    return {split: table[side == split].reset_index(drop=True) for split in SPLITS}


TASKS = {"fairface": fairface, "celeba": celeba, "eyes": eyes}
