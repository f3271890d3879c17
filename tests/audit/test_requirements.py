"""Requirements, their three verdicts and their exit status."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import fastflow
from tests.cli.test_cli import run

GAP = "opportunity gap at most 10 points"


def table(*groups):
    """From each group's count of positives and how many of them are found."""
    parts = [
        pd.DataFrame({"g": f"g{i}", "y": 1, "pred": (np.arange(count) < found) * 1})
        for i, (count, found) in enumerate(groups)
    ]
    return pd.concat([*parts, *(own.assign(y=0, pred=0) for own in parts)], ignore_index=True)


def audit(rows, require, groups="g"):
    return fastflow.evaluate_predictions(rows, label="y", groups=groups, require=require)


@pytest.mark.parametrize(
    "groups, verdict, status",
    [
        ([(1000, 900), (1000, 880)], "pass", 0),
        ([(1000, 900), (1000, 700)], "fail", 4),
        ([(40, 36), (40, 36)], "too little data", 5),
        ([(1000, 900)], "too little data", 5),
        ([(1000, 900), (1000, 900), (10, 0)], "too little data", 5),  # set apart, and plainly worse
    ],
)
def test_the_verdict_is_the_exit_status(groups, verdict, status, tmp_path, capsys):
    table(*groups).to_csv(path := tmp_path / "p.csv")
    options = ["--label", "y", "--group", "g", "--require", GAP, "--out", tmp_path]
    assert run("evaluate", path, *options, "--require", "accuracy >= 0.5") == status
    assert verdict in capsys.readouterr().out
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == verdict


def test_a_requirement_holds_for_every_grouping_unless_it_names_one():
    rows = table((1000, 900), (1000, 700)).assign(h=[0, 1] * 2000)
    found = audit(rows, ["eod<=10%", "Worst group at least 0.86 by h"], ["g", "h", "y"])
    verdicts = found.requirements[["grouping", "verdict"]].to_numpy().tolist()
    assert verdicts == [["g × h × y", "fail"], ["g", "fail"], ["h", "pass"], ["h", "pass"]]
    assert audit(rows, ()).verdict is None


@pytest.mark.parametrize(
    "text, message",
    [
        ("be fair", "cannot read"),
        ("gap <= 0.1", "names no metric"),
        ("eod <= 10", "give a share"),
        ("eod <= 1", "give a share"),
        ("nll <= 10%", "not a percentage"),
        ("ece <= 0.1", "has no ece"),
        ("eod <= 0.1 by race", "names no grouping"),
        ("accuracy >= 0.5 by g", "takes no 'by'"),
    ],
)
def test_a_requirement_that_cannot_be_checked_is_an_error(text, message):
    with pytest.raises(ValueError, match=message):
        audit(table((5, 4), (5, 4)), text)


def test_a_gap_needs_groups():
    with pytest.raises(ValueError, match="needs groups"):
        audit(table((5, 4)), GAP, ())


@pytest.mark.parametrize(
    ("others", "text"),
    [
        (
            [(f"s{i}", k % 2, k % 2 ^ (k < 3)) for i in range(100) for k in range(12)],
            "worst group >= 0.9",
        ),
        ([("s", 0, 0)] * 29, "parity <= 10 points"),
        ([("none positive", 0, 0)] * 500, "opportunity gap at most 10 points"),
    ],
)
def test_a_requirement_does_not_pass_on_groups_that_it_leaves_out(others, text):
    fair = [(g, *pair) for g in "AB" for pair in [(1, 1)] * 1400 + [(1, 0)] * 100 + [(0, 0)] * 1500]
    reports = [
        audit(pd.DataFrame(rows, columns=["g", "y", "prediction"]), text)
        for rows in (fair, fair + others)
    ]
    assert [report.verdict for report in reports] == ["pass", "too little data"]
    assert not re.search(r"-[\d.]+ points \(.*below everyone else", str(reports[1]))
