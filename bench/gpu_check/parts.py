"""The parts of the check. Each adds to a dict of what it found, and skips what that holds."""

import re
import sys
import tomllib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from bench import isolated
from bench.isolated import ROOT, OutOfTime

# Tests that need a GPU, pick one when there is one, or run the command line, which picks one.
USES_GPU = re.compile(
    r'mark\.gpu|cuda\.is_available|every_route|fastflow\.cli|"fastflow"|default_device'
)
DONE = {"outcome": "done"}


@dataclass(frozen=True)
class Limits:
    timeout: float  # seconds for a test, or for one step of a benchmark
    deadline: float  # by the clock
    without: tuple[str, ...] = ()  # contenders to leave out


def gpu_test_files(tests: Path) -> list[Path]:
    return [path for path in sorted(tests.rglob("test_*.py")) if USES_GPU.search(path.read_text())]


def run_tests(files: list[Path], found: dict, limits: Limits) -> None:
    """A process for each file, and a new one after a test that hangs, crashes or spoils the GPU."""
    for path in files:
        whole = f"all of {path.parent.name}/{path.name}"
        while whole not in found:
            command = [
                "-m",
                "pytest",
                "-p",
                "bench.gpu_check.plugin",
                "-q",
                "--tb=short",
                str(path),
            ]
            run = isolated.attempt(command, found, limits.timeout, limits.deadline)
            found |= {event["test"]: event["found"] for event in run.events if "test" in event}
            if run.ending == "out of time":
                raise OutOfTime
            fault = {"outcome": "hung" if run.ending == "hung" else "crashed", "output": run.output}
            if run.last("step"):
                found[run.last("step")] = fault
            elif not run.last("stopped"):
                found[whole] = DONE if run.last("finished") else fault


def _version(requirement: str) -> tuple[str, str | None]:
    name = re.split(r"[^\w.-]", requirement)[0]
    try:
        return name, metadata.version(name)
    except metadata.PackageNotFoundError:
        return name, None


def run_info(found: dict, limits: Limits) -> None:
    """The packages that are there, and `fastflow info --check`."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    versions = dict(map(_version, [*needs, "triton", "cuda-bindings", "torchdiffeq", "pytest"]))
    for name, version in {"python": sys.version.split()[0], **versions}.items():
        found[name] = {"outcome": "present" if version else "missing", "output": version or name}
    # It limits each check's time itself.
    run = isolated.attempt(["-m", "fastflow", "info", "--check"], (), float("inf"), limits.deadline)
    ending = "hung" if run.ending == "out of time" else run.ending
    found["fastflow info --check"] = {"outcome": ending, "output": run.output}


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def run_cells(function: str, cells: Callable[[], dict], found: dict, limits: Limits) -> None:
    """`cells` gives each cell's target, or None."""
    waiting = [(cell, target) for cell, target in cells().items() if str(cell) not in found]
    for place, (cell, target) in enumerate(waiting):
        try:
            rows, failures = isolated.call(function, asdict(cell), device(), **asdict(limits))
        except OutOfTime:
            if place:  # it gets the whole time of the next run
                raise
            rows, failures = {}, {function: {"outcome": "hung", "output": "too slow for a part"}}
        found[str(cell)] = {"outcome": "failed" if failures else "passed", "failures": failures}
        found[str(cell)] |= {"target": target, "measured": speedups(rows), "rows": rows}


def speedups(rows: dict) -> dict[str, float]:
    """The fastest peer's time over each of ours."""
    ours = {name: row["seconds"] for name, row in rows.items() if name.startswith("fastflow")}
    peers = [row["seconds"] for name, row in rows.items() if name not in ours]
    return {name: min(peers) / seconds for name, seconds in ours.items() if peers}


def _cells(module: str, targets: bool) -> dict:
    """Those of a benchmark that have a target, or all the others."""
    from importlib import import_module

    benchmark = import_module(module)
    aimed = benchmark.targets(device())
    return aimed if targets else {c: None for c in benchmark.grid(device()) if c not in aimed}


def all_parts() -> dict[str, Callable[[dict, Limits], None]]:
    """In the order in which they run."""
    files = gpu_test_files(ROOT / "tests")
    parts = {
        f"tests-{folder.name}": partial(run_tests, [f for f in files if f.parent == folder])
        for folder in dict.fromkeys(path.parent for path in files)
    }
    parts["info"] = run_info
    for suffix, targets in (("", True), ("-grid", False)):
        for name, function, module in (
            ("head", "bench.measure:measure", "bench.cells"),
            ("call", "bench.backbones:measure", "bench.backbones"),
        ):
            parts[name + suffix] = partial(run_cells, function, partial(_cells, module, targets))
    return parts
