"""What `balance` found and did."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from fastflow.audit.formats import cell, number

SYSTEMS = ("before", "control", "after")
OUTCOMES = {
    "balanced": "balanced",
    "no gain": "left as it was, as its worst cell would not gain measurably",
    "too dear": "left as it was, as the price would pass the cap",
}


@dataclass(frozen=True, eq=False)
class BalanceReport:
    """Accuracies on the images that `balance` was given. Those after it are cross-validated.

    The control only takes the classes' frequencies out of the model's answers.
    """

    summary: pd.DataFrame  # a row for each attribute
    cells: pd.DataFrame  # a row for each class in each group
    inferred: bool  # whether `balance` found the groups itself

    @property
    def changed(self) -> bool:
        return bool((self.summary.outcome == "balanced").any())

    def __str__(self) -> str:
        parts = [self._describe(row) for row in self.summary.to_dict("records")]
        notes = [
            "Accuracy in %. After is cross-validated. The control evens out the classes alone."
        ]
        if self.cells.small.any():
            notes.append("A cell marked * has too few images to be judged.")
        if self.inferred:
            notes.append(
                "The groups are inferred from the features, and may not be those you mean."
            )
        return "\n\n".join([*parts, "\n".join(notes)])

    __repr__ = __str__

    def _describe(self, row: Any) -> str:
        cells = self.cells[self.cells.attribute == row["attribute"]]
        lines = [
            [own["class"], own["group"] + " *" * own["small"], own["images"]]
            + [number("", own[system]) for system in SYSTEMS]
            for own in cells.to_dict("records")
        ]
        for title, name, images in (
            ("worst cell", "worst", ""),
            ("all", "accuracy", row["images"]),
        ):
            lines.append([title, "", images, *(number("", row[f"{name}_{s}"]) for s in SYSTEMS)])
        table = pd.DataFrame(lines, columns=["class", "group", "images", *SYSTEMS])
        gain, price = ("{} points ({})".format(*cell(row, name)) for name in ("gain", "price"))
        return (
            f"{row['attribute']}: {OUTCOMES[row['outcome']]}.\n"
            f"Gain of the worst cell: {gain}. Price in accuracy: {price}.\n"
            f"{table.to_string(index=False)}"
        )
