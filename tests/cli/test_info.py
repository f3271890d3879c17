import re

import pytest
import torch

from fastflow.backends import CHECKS
from fastflow.cli import common, info
from fastflow.cli.main import main
from fastflow.common import qualification
from fastflow.common.qualification.verdicts import Verdict
from tests.common.kernels import check, starts


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTFLOW_CACHE", str(tmp_path / "cache"))


def test_check_runs_afresh_and_info_only_reads(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(common, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(info, "_checks", lambda device: [check("follows a file", tmp_path)])
    assert main(["info"]) == 0 and not starts(tmp_path)
    assert "follows a file: not checked yet" in capsys.readouterr().out
    assert main(["info", "--check"]) == 0
    shown = r"passed\n +a small job +error \S+ \(limit 1e-04\), \S+ ms against \S+\n"
    assert re.search(shown, capsys.readouterr().out)
    (tmp_path / "broken").touch()
    assert main(["info", "--check"]) == 1
    capsys.readouterr()
    assert main(["info"]) == 0 and len(starts(tmp_path)) == 2
    assert "failed: its error is 1 on a small job" in capsys.readouterr().out


def test_check_without_a_gpu_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["info", "--check"]) == 1
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.parametrize(("verdict", "auto"), [(None, "torch"), (Verdict(True), "triton")])
def test_info_on_a_card(monkeypatch, capsys, verdict, auto):
    monkeypatch.setattr(common, "default_device", lambda: torch.device("cuda"))
    for backend in CHECKS:
        monkeypatch.setattr(backend, "missing", lambda device: None)
        monkeypatch.setattr(backend, "describe", lambda device: "a card")
    monkeypatch.setattr(qualification, "cached", lambda check, device: verdict)
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert len(re.findall("^check ", output, re.MULTILINE)) == 5
    assert re.search(f"auto +{auto} in .* on cuda\nauto +(cpu|torch) in .* on cpu", output)
    assert re.findall(r"(\w+) .*only by name", output) == ["cuda"]


@pytest.mark.gpu
def test_info_lists_the_checks_of_a_real_card(capsys):
    assert main(["info"]) == 0
    assert "engine cudnn: not checked yet" in capsys.readouterr().out
