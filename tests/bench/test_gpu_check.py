"""The driver of `make gpu-check`, with real children that pass, fail, hang and crash."""

import contextlib
import json
import math
import os
import subprocess
import sys
import time
import weakref
from functools import partial
from unittest import mock

import psutil
import pytest
import torch

from bench import isolated, peers
from bench.cells import Cell
from bench.gpu_check import __main__ as driver
from bench.gpu_check import parts
from bench.gpu_check.parts import Limits

TESTS = """
import os, pathlib, signal, subprocess, sys, time
import pytest
from bench import isolated

spoilt = []

def test_passes(): pass
def test_fails(): assert 1 == 2
def test_is_skipped(): pytest.skip("no card")
def test_lacks_a_package(): import no_such_package
def test_lacks_our_own_module(): import fastflow.no_such_module
def test_crashes(): os.kill(os.getpid(), signal.SIGSEGV)
def test_exits(): os._exit(0)
def test_hangs():
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path("helper").write_text(str(helper.pid))
    # As if an hour had gone by, so that a slow machine needs no short timeout.
    os.utime(pathlib.Path(os.environ[isolated.FOLDER], "events"), (0, time.time() - 3600))
    time.sleep(600)
def test_spoils_the_gpu():
    spoilt.append(True)
    raise RuntimeError("CUDA error: an illegal memory access was encountered")
def test_comes_last(): assert not spoilt
"""
CONTENDERS = """
import os, signal, time
from bench.isolated import step, wanted

def measure(cell, device):
    work = {
        "fastflow auto": lambda: 1,
        "fastflow raises": lambda: 1 / 0,
        "fastflow crashes": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "slow peer": lambda: 9,
        "torch.compile": lambda: 3.5,
    }
    rows = {}
    for name in filter(wanted, work):
        with step(name):
            rows[name] = {"seconds": work[name](), "probs_error": 1e-3 * cell["images"]}
    return rows
"""
AMPLE = Limits(timeout=600, deadline=math.inf)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def written(path, text):
    path.write_text(text)
    return path


def outcomes(found):
    return {name.split("::test_")[-1]: entry["outcome"] for name, entry in found.items()}


def test_every_test_gets_its_outcome_whatever_those_before_it_do(tmp_path):
    files = {"test_a.py": TESTS, "test_b.py": "import absent", "test_c.py": "import os; os.abort()"}
    found = {}
    parts.run_tests([written(tmp_path / name, text) for name, text in files.items()], found, AMPLE)
    assert outcomes(found) == {
        "passes": "passed",
        "fails": "failed",
        "is_skipped": "skipped",
        "lacks_a_package": "missing",
        "lacks_our_own_module": "failed",
        "crashes": "crashed",
        "exits": "crashed",
        "hangs": "hung",
        "spoils_the_gpu": "failed",
        "comes_last": "passed",
        f"all of {tmp_path.name}/test_a.py": "done",
        "test_b.py": "missing",
        f"all of {tmp_path.name}/test_b.py": "done",
        f"all of {tmp_path.name}/test_c.py": "crashed",
    }
    assert "assert 1 == 2" in found["test_a.py::test_fails"]["output"]
    assert found["test_a.py::test_lacks_a_package"]["output"] == "no_such_package"
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "helper").read_text())).status() == "zombie"


def test_a_silent_child_is_ended_by_the_timeout():
    assert (
        isolated.attempt(["-c", "import time; time.sleep(600)"], (), 0.3, math.inf).ending == "hung"
    )


def test_a_part_that_runs_out_of_time_goes_on_where_it_stopped(tmp_path):
    path = written(tmp_path / "test_a.py", "def test_old(): 1 / 0\ndef test_new(): pass")
    work, part = partial(parts.run_tests, [path]), {"finished": False}
    part["found"] = {"test_a.py::test_old": {"outcome": "passed"}}
    part = driver.run_part(work, part, Limits(600, time.time()))
    assert not part["finished"] and outcomes(part["found"]) == {"old": "passed"}
    part = driver.run_part(work, part, AMPLE)
    assert part["finished"] and outcomes(part["found"]).items() >= {
        ("old", "passed"),
        ("new", "passed"),
    }
    assert outcomes(driver.run_part(work, part, AMPLE)["found"])["old"] == "failed"


def test_parts_merge_into_one_file_with_each_target_beside_its_measurement(tmp_path, monkeypatch):
    written(tmp_path / "contenders.py", CONTENDERS)
    cells = {Cell(1): 3, Cell(2): 4, Cell(9): 3}  # the last is fast enough, but wrong
    own = {
        "broken": lambda found, limits: 1 / 0,
        "head": partial(parts.run_cells, "contenders:measure", lambda: cells),
        "fine": lambda found, limits: found.update(test={"outcome": "passed"}),
    }
    monkeypatch.setattr(driver, "all_parts", lambda: own)
    assert driver.main([]) == 1
    assert driver.main(["--part", "fine"]) == 0
    results = json.loads((tmp_path / "build/gpu-check.json").read_text())
    assert list(results["parts"]) == list(own)
    assert [(t["target"], t["measured"], t["met"]) for t in results["targets"]] == [
        (target, {"fastflow auto": 3.5}, cell == Cell(1)) for cell, target in cells.items()
    ]
    failures = results["parts"]["head"]["found"][str(Cell(1))]["failures"]
    assert outcomes(failures) == {"fastflow raises": "failed", "fastflow crashes": "crashed"}
    assert "ZeroDivisionError" in failures["fastflow raises"]["output"]
    del results["parts"]["head"]["found"][str(Cell(1))]["rows"]["torch.compile"]
    assert not driver.targets(results["parts"])[0]["met"]


def test_it_takes_the_tests_that_pick_a_gpu_too():
    names = {path.name for path in parts.gpu_test_files(isolated.ROOT / "tests")}
    assert {"test_cuda_gpu.py", "test_backends.py", "test_stem.py", "test_cli.py"} <= names
    assert "test_cuda_emulated.py" not in names


def test_a_bare_checkout_has_the_kernels_sources():
    # Without `site`, no installation is seen.
    code = (
        "from importlib.machinery import PathFinder as Finder\n"
        "for name in ('kernels', 'cuda_sources'): assert Finder.find_spec(name, ['fastflow'])\n"
        "import bench.isolated, bench.gpu_check.parts"
    )
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    subprocess.run([sys.executable, "-Sc", code], cwd=isolated.ROOT, env=environment, check=True)


def test_a_graphed_peer_keeps_its_weights_alive(monkeypatch):
    for name in ("CUDAGraph", "Stream", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    with torch.no_grad():
        replay, weight = peers.graphed(layer, x), weakref.ref(layer.weight)
    del layer
    assert weight() is not None and replay(x).shape == (2,)
