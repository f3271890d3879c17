"""Bulk prediction on a real Ray, which runs in a network namespace that has only loopback."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import timm
import torch

import fastflow
from bench.heads import random_inputs, randomise
from fastflow import bulk, cluster
from tests.models import PREPROCESS, tiny_model

pytest.importorskip("ray")

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
STRACE = ["strace", "-f", "--seccomp-bpf", "-s0", "-etrace=bind,connect,sendto,sendmsg,sendmmsg"]
UNREADABLE = ["03.png", "17.png"]
NOT_UTF8 = os.fsdecode(b"caf\xe9.png")


def run_isolated(trace, *arguments):
    """What Python printed. It fails if any process names an address that is not loopback."""
    if not all(map(shutil.which, ["unshare", "ip", "strace"])):
        pytest.skip("needs unshare, ip and strace")
    if subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("cannot make a network namespace")
    done = subprocess.run(
        [*ISOLATED, *STRACE, "-o", trace, sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', trace.read_text()))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    return done


@pytest.fixture(scope="module")
def job(photos, tmp_path_factory):
    """A folder with a model and images, and the table that one process makes of them."""
    root = tmp_path_factory.mktemp("cluster")
    (root / "images").mkdir()
    names = [f"{i:02}.png" for i in range(60)] + ["=1+1.png", 'a, "b".png', NOT_UTF8]
    for name, source in zip(names, sorted((photos / "train").rglob("*.png")), strict=False):
        (root / "images" / name).write_bytes(b"" if name in UNREADABLE else source.read_bytes())
    torch.manual_seed(0)
    classifier = timm.create_model("test_resnet", num_classes=2)
    model = randomise(fastflow.Model(classifier, ["=blue", "007"], preprocess=PREPROCESS))
    data = *random_inputs(model, 200), torch.arange(200) % 2
    fastflow.calibrate(model, data, coverage=0.9, solver="heun", steps=2, progress=False)
    model.save(root / "model")
    paths = sorted((root / "images").iterdir())
    parts = bulk.answers(model, paths, precision="float32")
    table = pandas.concat([pandas.DataFrame(part.columns) for part in parts], ignore_index=True)
    # Or rows out of order would pass.
    assert table["p_007"].dropna().diff().abs().median() > 1e-3
    return root, [path.name for path in paths], table


@pytest.fixture(scope="module")
def report(job):
    root = job[0]
    run_isolated(root / "trace", "-m", "tests.cluster_script", root)
    return json.loads((root / "report.json").read_text())


def test_the_example_starts_a_private_ray_and_writes_parquet(job, tmp_path):
    root, names, expected = job
    out = tmp_path / "new" / "out.parquet"
    arguments = "examples/ray_predict.py", root / "model", root / "images", out
    done = run_isolated(tmp_path / "trace", *arguments)
    assert "61 of 63 images" in done.stdout and all(name in done.stdout for name in UNREADABLE)
    found = pandas.read_parquet(out)
    assert found.pop("file").tolist() == [name.replace("\udce9", r"\xe9") for name in names]
    assert "accepted" in found
    pandas.testing.assert_frame_equal(found, expected, check_dtype=False, atol=2e-4)
    assert list(out.parent.iterdir()) == [out]


def test_a_killed_worker_loses_and_repeats_no_row(job, report):
    root, names, expected = job
    assert (root / "killed").exists()
    with (root / "out.csv").open(errors="surrogateescape", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["file", "label", "confidence", "p_=blue", "p_007", "accepted"]
    assert [row[0] for row in rows] == [name.replace("=", "'=") for name in names]
    for name, row, one in zip(names, rows, expected.values, strict=True):
        if name in UNREADABLE:
            assert row[1:] == [""] * 5
        else:
            assert (row[1], row[5]) == (one[0].replace("=", "'="), str(one[4]))
            assert list(map(float, row[2:5])) == pytest.approx(one[1:4], abs=1e-5)
    assert all(name in text for name, text in zip(UNREADABLE, report["failures"], strict=True))


def test_each_worker_loads_the_model_once(job, report):
    loads = (job[0] / "loads").read_text().split()
    # The job may end before the killed worker's successor is up.
    assert len(loads) == len(set(loads)) in (2, 3)


def test_a_workers_refusal_is_raised_as_it_is_and_leaves_no_file(job, report):
    assert report["refusal"].startswith("backend 'cuda' cannot run")
    assert not list(job[0].glob("*refused*"))


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(cluster, "_connect", lambda *_: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    "change, error, match",
    [
        ({"out": "old.csv"}, FileExistsError, "--overwrite"),
        ({"out": "out.xlsx"}, ValueError, r"\.csv or \.parquet"),
        ({"names": []}, ValueError, "0 names for 1 paths"),
        ({"options": {"solver": "rk4"}}, ValueError, "unknown solver"),
        ({"options": {"noise": "independent"}}, ValueError, "the noise is shared"),
        ({"workers": 0}, ValueError, "workers"),
        ({"device": "cuda:1"}, ValueError, "Ray picks the GPU"),
    ],
)
def test_a_bad_job_is_refused_before_ray_starts(no_ray, tmp_path, change, error, match):
    (tmp_path / "old.csv").write_text("mine")
    arguments = {"names": ["a"], "paths": ["a.png"], "out": "out.csv"} | change
    with pytest.raises(error, match=match):
        cluster.predict(tiny_model(), **arguments | {"out": tmp_path / arguments["out"]})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_no_images_give_a_table_with_no_rows(no_ray, tmp_path):
    out = tmp_path / "out.parquet"
    out.write_text("old")
    assert cluster.predict(tiny_model(), [], [], out, overwrite=True) == []
    assert list(pandas.read_parquet(out)) == ["file", "label", "confidence", "p_blue", "p_red"]


def test_a_file_that_appears_during_the_job_is_kept(monkeypatch, tmp_path):
    out = tmp_path / "out.csv"

    def answers(model, paths):
        out.write_text("theirs")
        yield from bulk.answers(model, paths)

    monkeypatch.setattr(cluster, "answers", answers)
    with pytest.raises(FileExistsError):
        cluster.predict(tiny_model(), ["a"], ["a.png"], out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_without_ray_the_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\] extra"):
        cluster.predict(tiny_model(), ["a"], ["a.png"], tmp_path / "out.csv")
