"""The paper's three tasks and one for balancing, each as tables with a column `file`."""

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
SKEWED = (  # by gender
    *("Blond_Hair", "Wearing_Earrings", "Wavy_Hair", "High_Cheekbones", "Young", "Big_Nose"),
    *("Bags_Under_Eyes", "Arched_Eyebrows"),
)
SHARES = dict(zip(SPLITS, (0.65, 0.15, 0.2), strict=True))


@dataclass(frozen=True)
class Task:
    name: str
    classes: dict[str, list[str]]  # two for each attribute
    groups: tuple[str, ...]
    tables: dict[str, pd.DataFrame]
    epochs: float = 1  # of the base, as a share of the scale's

    @property
    def group(self) -> str:
        """The column that a method which needs groups is given."""
        return self.groups[0]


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
    tables = _celeba_tables(folder, CELEBA, 14_000, SHARES)
    return Task("celeba", {name: ["no", "yes"] for name in CELEBA}, ("Male",), tables, 2 / 3)


def skewed(folder: Path) -> Task:
    """Its split `spare` is for trying methods out, so that none is chosen on `test`."""
    shares = {"train": 0.45, "val": 0.15, "test": 0.25, "spare": 0.15}
    tables = _celeba_tables(folder, SKEWED, 20_000, shares)
    return Task("skewed", {name: ["no", "yes"] for name in SKEWED}, ("Male",), tables, 1 / 2)


def _celeba_tables(folder: Path, attributes, images: int, shares) -> dict[str, pd.DataFrame]:
    """From img/, list_attr_celeba.txt and identity_CelebA.txt. No person is in two splits."""
    table = pd.read_csv(folder / "list_attr_celeba.txt", sep=r"\s+", skiprows=1).head(images)
    table = table[[*attributes, "Male"]].replace({-1: "no", 1: "yes"})
    people = pd.read_csv(folder / "identity_CelebA.txt", sep=" ", header=None, index_col=0)[1]
    table["file"] = f"{folder.resolve()}/img/" + table.index
    return _split(table, people[table.index].to_numpy(), shares)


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


def _split(table: pd.DataFrame, subjects: np.ndarray, shares=SHARES) -> dict[str, pd.DataFrame]:
    """With about these shares of the subjects."""
    distinct, index = np.unique(subjects, return_inverse=True)
    side = np.random.default_rng(0).choice([*shares], len(distinct), p=[*shares.values()])[index]
    return {split: table[side == split].reset_index(drop=True) for split in shares}


TASKS = {"fairface": fairface, "celeba": celeba, "eyes": eyes, "skewed": skewed}
