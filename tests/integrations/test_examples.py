"""Runs each example against the real libraries. Ray's need a process of their own."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))

# What must hold of an example's variables and of what it printed.
CHECKS = {
    "frozen_encoder": lambda _, out: "['temple', 'flower']" in out,
    "hub_model": lambda _, out: "README.md" in out and "goldfish" in out,
    "pretrained_classifiers": lambda _, out: "transformers: palace" in out,
    "pytorch_module": lambda found, _: found["accuracy"] > 0.7,
    "sklearn_fairlearn": lambda found, _: (
        max(found["gaps"]["thresholds"], found["gaps"]["reduction"]) < found["gaps"]["plain"] / 2
    ),
    "sklearn_mapie": lambda found, _: 0.85 < found["coverage"] < 0.95,
    "solve_ode": lambda found, _: found["gap"] < 1e-5,
}


@pytest.mark.filterwarnings("ignore:training the head did not lower")
@pytest.mark.parametrize(
    "path", [path for path in EXAMPLES if not path.match("ray_*")], ids=lambda path: path.stem
)
def test_an_example_runs(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path)])
    found = runpy.run_path(str(path), run_name="__main__")
    out = capsys.readouterr().out
    assert CHECKS.get(path.stem, lambda *_: out)(found, out), out
