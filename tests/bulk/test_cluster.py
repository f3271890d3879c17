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
from fastflow.bulk import answers as bulk_answers
from fastflow.bulk import cluster
from tests.heads import random_inputs, randomise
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
        cwd=Path(__file__).parents[2],
        env={k: v for k, v in os.environ.items() if not re.match("RAY_|CUDA_VISIBLE", k)},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', trace.read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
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
    parts = bulk_answers.answers(model, paths, precision="float32")
    table = pandas.concat([pandas.DataFrame(part.columns) for part in parts], ignore_index=True)
    # Or rows out of order would pass.
    assert table["p_007"].dropna().diff().abs().median() > 1e-3
    return root, [path.name for path in paths], table


@pytest.fixture(scope="module")
def report(job):
    root = job[0]
    run_isolated(root / "trace", "-m", "tests.bulk.cluster_script", root)
    return json.loads((root / "report.json").read_text())


def test_the_example_starts_a_private_ray_and_writes_parquet(job, tmp_path):
    root, names, expected = job
    out = tmp_path / "new" / "out.parquet"
    arguments = "examples/ray_predict.py", root / "model", root / "images", out
    done = run_isolated(tmp_path / "trace", *arguments)
    assert "2 unreadable" in done.stdout and all(name in done.stdout for name in UNREADABLE)
    found = pandas.read_parquet(out)
    assert found.pop("file").tolist() == [
        str(root / "images" / name).replace("\udce9", r"\xe9") for name in names
    ]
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


def test_each_worker_loads_the_model_once_and_has_a_gpu_of_its_own(job, report):
    lines = (job[0] / "loads").read_text().splitlines()
    pids, devices, gpus = zip(*map(str.split, lines), strict=True)
    # The job may end before the killed worker's successor is up.
    assert len(pids) == len(set(pids)) in (2, 3)
    assert set(devices) == {"cuda"} and set(gpus) == {"0", "1"}


def test_a_workers_refusal_is_raised_as_it_is_and_leaves_no_file(job, report):
    assert report["refusal"].startswith("backend 'cuda' cannot run")
    assert not (job[0] / "refused.csv").exists()


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(cluster, "_connect", lambda *_: pytest.fail("Ray was started"))


@pytest.mark.parametrize(
    "placement, match",
    [({"workers": 0}, "workers"), ({"threads": 0.5}, "threads"), ({"device": "cuda:1"}, "picks")],
)
def test_a_bad_placement_is_refused_before_ray_starts(no_ray, placement, match):
    with pytest.raises((TypeError, ValueError), match=match):
        list(cluster.answers(tiny_model(), ["a.png"], **placement))


def test_no_images_need_no_ray(no_ray):
    assert list(cluster.answers(tiny_model(), [])) == []


@pytest.mark.parametrize(
    "has, device, threads, expected",
    [
        ({"CPU": 9}, None, None, ("cpu", 1, 9)),
        ({"CPU": 9, "GPU": 1}, "cpu", 2, ("cpu", 2, 4)),
        ({"CPU": 9, "GPU": 2}, None, None, ("cuda", 4, 2)),
        ({"CPU": 96, "GPU": 2}, None, None, ("cuda", 8, 2)),
        ({"CPU": 9}, "cuda", None, ("cuda", 8, 0)),
    ],
)
def test_workers_fill_the_cluster(has, device, threads, expected):
    assert cluster._place(has, device, threads) == expected


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\] extra"):
        list(cluster.answers(tiny_model(), ["a.png"]))
